# Each target's settings, which `preset` names. They follow "Exploring Speculative Decoding in vLLM on AMD GPUs"
# (vLLM blog, AMD and Embedded LLM, August 2026); docs/methods.md lists what differs.

gemma-4-26b-a4b: &gemma
  model: google/gemma-4-26B-A4B-it
  hardware: mi300x
  target:
    tensor_parallel_size: 2
    engine_args:
      language_model_only: true
      reasoning_parser: gemma4
      enable_auto_tool_choice: true
      tool_call_parser: gemma4
      max_num_batched_tokens: 16384
      max_model_len: 32768

gemma-4-31b:
  <<: *gemma
  model: google/gemma-4-31B-it

qwen3-8b:
  model: Qwen/Qwen3-8B
  hardware: mi300x
  target:
    engine_args: {max_model_len: 4096, gpu_memory_utilization: 0.85}

qwen3.5-27b: &qwen
  model: Qwen/Qwen3.5-27B
  hardware: mi300x
  target: &qwen-target
    tensor_parallel_size: 2
    engine_args: {max_num_batched_tokens: 32768}

qwen3.5-122b-a10b:
  <<: *qwen
  model: Qwen/Qwen3.5-122B-A10B
  target: {<<: *qwen-target, tensor_parallel_size: 4}

qwen3.6-27b:
  <<: *qwen
  model: Qwen/Qwen3.6-27B

qwen3.6-35b-a3b:
  model: Qwen/Qwen3.6-35B-A3B
  hardware: mi300x
  target:
    tensor_parallel_size: 2
    env: {VLLM_ROCM_USE_AITER: "1"}
    engine_args:
      reasoning_parser: qwen3
      enable_auto_tool_choice: true
      tool_call_parser: qwen3_xml
      mm_encoder_tp_mode: data
      max_num_batched_tokens: 16384

kimi-k2.5:
  model: moonshotai/Kimi-K2.5
  hardware: mi300x
  target:
    tensor_parallel_size: 4
    env: &quick-reduce
      VLLM_ROCM_USE_AITER: "1"
      VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: INT4  # rounds the target's all-reduce, with or without speculation
    engine_args:
      language_model_only: true
      reasoning_parser: kimi_k2
      enable_auto_tool_choice: true
      tool_call_parser: kimi_k2

minimax-m3:
  model: MiniMaxAI/MiniMax-M3-MXFP8
  hardware: mi355x
  target:
    tensor_parallel_size: 8
    env:
      <<: *quick-reduce
      VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: "1"
      VLLM_ROCM_USE_AITER_MOE: "1"
      VLLM_USE_BREAKABLE_CUDAGRAPH: "0"
    engine_args:
      block_size: 128
      attention_config.indexer_kv_dtype: fp8
      linear_backend: emulation
      attention_backend: TRITON_ATTN
      language_model_only: true
      reasoning_parser: minimax_m3
      enable_auto_tool_choice: true
      tool_call_parser: minimax_m3
