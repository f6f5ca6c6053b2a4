# What `make test-gpu` sweeps: the default pair, on whatever GPU the node has.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
speculation: {method: draft_model, model: HuggingFaceTB/SmolLM2-135M-Instruct}
target:
  engine_args: {max_model_len: 2048}
