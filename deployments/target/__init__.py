"""The Target replica: the Serve process that starts a vLLM engine and passes requests to it.

`deployment.py` is what Serve calls. It wraps `hosted_target.py`, which needs no Ray, and which runs each
request through vLLM's own OpenAI app by way of `asgi.py`.
"""
