"""The drafter's end of remote drafting. It runs in a Drafter replica.

From the socket down to the model:

- `listener` admits targets, and `server` reads their asks and sends the answers.
- `batcher` turns the asks into forward passes of a `model`, and `overlap` fills the time between them.
- `state` holds each request's tokens, and gives it KV blocks from the pool of `blocks`.
"""
