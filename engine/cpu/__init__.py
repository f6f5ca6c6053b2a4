"""A vLLM platform that runs the GPU model runner and its speculators on a CPU."""
