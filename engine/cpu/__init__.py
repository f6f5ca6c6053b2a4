"""A vLLM platform that runs the GPU model runner and its speculators on a CPU.

vLLM enters through `platform.py`, which names the worker and the attention backend. The worker loads a model
(`loader.py`), points its layers at our kernels (`layers.py`) and records its forward pass (`replay.py`).
`step/` replaces the Triton kernels that the runner launches around the model.
"""
