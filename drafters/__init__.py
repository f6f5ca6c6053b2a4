"""Checkpoints and drafting."""
