http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: minimax-m3
    speculation:
      method: eagle3
      model: Inferact/MiniMax-M3-EAGLE3
      num_speculative_tokens: 3
      attention_backend: TRITON_ATTN
