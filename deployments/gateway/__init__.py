"""The Gateway replica: the routes, the limits, the choice of a target, and failover.

A request comes in through `http.py`, or from the Python client, to `Gateway.relay` in `deployment.py`.
`admission.py` takes or refuses it, `routing.py` chooses its target, and `relay.py` carries the reply back.
If the target is lost, `continuation.py` lets another go on with the same stream.
"""
