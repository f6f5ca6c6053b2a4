"""Sending finished spans to files and to a collector. It runs on threads of a Target replica."""
