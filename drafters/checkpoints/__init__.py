"""Reading and checking checkpoints without loading them. It runs in the builder, the command and replicas.

Start with `checkpoint.py`, which reads one checkpoint. `pair.py` finds a configuration's target and drafter,
and `review.py` checks that they fit each other. Only `weights.py` imports PyTorch.
"""
