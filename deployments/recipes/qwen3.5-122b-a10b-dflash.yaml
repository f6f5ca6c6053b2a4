http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: qwen3.5-122b-a10b
    speculation:
      method: dflash
      model: z-lab/Qwen3.5-122B-A10B-DFlash
      num_speculative_tokens: 15
