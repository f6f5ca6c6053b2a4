http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: kimi-k2.5
    speculation:
      method: dflash
      model: z-lab/Kimi-K2.5-DFlash
      num_speculative_tokens: 7
    target:
      engine_args: {trust_remote_code: true}  # its tokenizer is code in its repository
