"""The decisions that are made from measured statistics. Serve and the simulator call the same code.

- `acceptance.py` and `costs.py` learn how many tokens a round commits, and how long it takes.
- `length.py` divides the one by the other, to choose the proposal length.
- `capacity.py` turns both into a replica's load and speed, for `scaling.py` and `routing.py`.
- `pairing.py` gives each target a drafter, and `overlap.py` plans what a drafter does while it waits.
"""
