http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: gemma-4-26b-a4b
    speculation:
      method: gemma4_mtp
      model: google/gemma-4-26B-A4B-it-assistant
      num_speculative_tokens: 4
