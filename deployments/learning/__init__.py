"""The two deployments of an application that learns, and how the other replicas follow them.

    Target ── examples ──► Trainer ── candidates ──► Registry ── the version in use ──► Target, Drafter

- `trainer.py` is the Trainer deployment. With several workers it trains through `workers.py`.
- `registry.py` is the Registry deployment, on the head node.
- `following.py` keeps a replica on the version in use, and `shipping.py` sends a target's examples.
- `offline.py` is `foredraft train`, which does a Target's part, in `answering.py`, and then a Trainer's.

What they wire together is in `drafters/learning/`.
"""
