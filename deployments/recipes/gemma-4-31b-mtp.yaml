http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: gemma-4-31b
    speculation:
      method: gemma4_mtp
      model: google/gemma-4-31B-it-assistant
      num_speculative_tokens: 1
