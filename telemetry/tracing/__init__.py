"""Turning round records into spans. It runs in a Target replica, off the engine's step loop."""
