"""What plugs into the target's vLLM."""
