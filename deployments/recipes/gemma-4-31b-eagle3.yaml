http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: gemma-4-31b
    speculation:
      method: eagle3
      model: RedHatAI/gemma-4-31B-it-speculator.eagle3
      num_speculative_tokens: 3
