http_options: {host: 127.0.0.1}
applications:
- name: llm
  import_path: foredraft:build
  args:
    preset: gemma-4-26b-a4b
    speculation:
      method: dflash
      model: z-lab/gemma-4-26B-A4B-it-DFlash
      num_speculative_tokens: 15
      attention_backend: triton_attn
    target:
      engine_args: {attention_backend: triton_attn, gpu_memory_utilization: 0.8}
