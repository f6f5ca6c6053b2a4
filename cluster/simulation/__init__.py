"""Replays of the policies on SimPy, a simulated clock. Every figure from here is simulated.

- `sweeps.py` and `traffic.py` hold the inputs: measured speeds and acceptance, and recorded arrivals.
- `lengths.py` runs the length controller against one sweep.
- `replica.py` is one target, and `fleet.py` is an autoscaled pool of them.
- `serve.py` is Ray Serve's part in autoscaling, and `comparison.py` compares its policy with Foredraft's.
"""
