http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: gemma-4-31b
    speculation:
      method: dspark
      model: RedHatAI/gemma-4-31B-it-speculator.dspark
      num_speculative_tokens: 7
      attention_backend: triton_attn
    target:
      engine_args: {attention_backend: triton_attn, gpu_memory_utilization: 0.85}
