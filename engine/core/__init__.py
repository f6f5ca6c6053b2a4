"""Foredraft's scheduler. It runs in vLLM's engine core process."""
