"""Replays of the policies on SimPy, a simulated clock. Every figure from here is simulated.

- `sweeps.py` and `traffic.py` hold the inputs: measured speeds and acceptance, and recorded arrivals.
- `lengths.py` runs the length controller against one sweep.
- `scenarios.py` makes synthetic arrivals, and `comparison.py` derives a pool's costs from sweeps.
- `replica.py` is one target, `metered.py` one that measures itself, and `fleet.py` a pool of those.
- `serve.py` is Ray Serve's part in autoscaling. `rivals.py` runs its policy and a fixed fleet against ours.
- `speeds.py` is the cost model for sizing, and `sizing.py` finds the smallest fleet that keeps an SLO.
  It tries each fleet with `replay.py`, which is compiled.
"""
