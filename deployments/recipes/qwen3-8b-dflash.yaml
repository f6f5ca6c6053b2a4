http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: qwen3-8b
    speculation:
      method: dflash
      model: z-lab/Qwen3-8B-DFlash-b16
      num_speculative_tokens: 7
    target:
      engine_args: {max_num_batched_tokens: 16384}
