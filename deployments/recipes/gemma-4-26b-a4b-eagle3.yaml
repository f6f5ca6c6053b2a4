http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: gemma-4-26b-a4b
    speculation:
      method: eagle3
      model: RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3
      num_speculative_tokens: 1
    target:
      engine_args: {gpu_memory_utilization: 0.8}
