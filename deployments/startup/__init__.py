"""Checking a config and building its application. It runs in `serve run`, or in Serve's build task."""
