"""Training an EAGLE-3 drafter on a target's features. Nothing here imports vLLM or Ray.

These need no PyTorch, so any process may import them:

- `examples.py` is what a target samples of a request, `channel.py` carries that, and `buffer.py` keeps it.
- `store.py` is the directory of versions. `keeper.py` and `first_tries.py` decide which is in use.
- `messages.py` is what the replicas send each other.
- `coach.py` decides when to train, and what becomes a candidate. It works on any `Learner` of `learner.py`.

These run only where the training does:

- `model.py` builds the model of `speculators` from the config of `settings.py`. `weights.py` checks weights.
- `batches.py` packs examples for it, and `scoring.py` works out how their replies would have been drafted.
- `training.py` is the `Learner` on one device.
"""
