"""The Gateway replica: the routes, the limits, the choice of a target, and failover."""
