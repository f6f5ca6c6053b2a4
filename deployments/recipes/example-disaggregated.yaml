# One MI300X node: up to seven targets share two drafters, which split the eighth GPU.
http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: qwen3-8b
    placement: disaggregated
    speculation: {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16}
    target: {min_replicas: 2, max_replicas: 7}
    drafter: {gpus: 0.5, min_replicas: 1, max_replicas: 2}
