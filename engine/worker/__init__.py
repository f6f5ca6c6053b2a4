"""The target's model runner, its speculators and its verifier. It runs in each of vLLM's worker ranks."""
