"""Replays of the policies on SimPy. Every figure from here is simulated."""
