http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: qwen3-8b
    speculation:
      method: dspark
      model: deepseek-ai/dspark_qwen3_8b_block7
      num_speculative_tokens: 7  # its block; the published launch had 11, which measured slower
    target:
      engine_args: {max_num_batched_tokens: 16384}
