"""What plugs into vLLM.

`launch/` runs in a replica, `core/` in vLLM's engine core, and `worker/` in each of its ranks. The modules
beside them hold what those processes share.
"""
