"""Configuration, hardware and placement. Nothing here imports Ray, torch or vLLM."""
