"""Configuring, starting and steering vLLM. It runs in a replica's own process."""
