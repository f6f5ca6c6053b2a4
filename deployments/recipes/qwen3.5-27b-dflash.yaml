http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: qwen3.5-27b
    speculation:
      method: dflash
      model: z-lab/Qwen3.5-27B-DFlash
      num_speculative_tokens: 15
