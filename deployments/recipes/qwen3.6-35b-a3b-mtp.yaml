http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: qwen3.6-35b-a3b
    speculation:
      method: mtp
      num_speculative_tokens: 3
      moe_backend: triton
