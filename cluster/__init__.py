"""Everything that Foredraft decides about a cluster. Nothing here imports Ray, torch or vLLM.

- `config/` reads and validates the application's arguments.
- `placement/` turns a configuration into deployments, and finds each replica a node.
- `policies/` chooses proposal lengths, replica counts and routes from measured statistics.
- `simulation/` replays those policies on a simulated clock.
"""
