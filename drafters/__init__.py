"""Drafters: the methods, the checkpoints that hold them, and running one apart from its target."""
