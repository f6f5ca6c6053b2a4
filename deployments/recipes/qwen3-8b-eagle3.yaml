http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: qwen3-8b
    speculation:
      method: eagle3
      model: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3
      num_speculative_tokens: 5
