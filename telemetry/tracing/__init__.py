"""Making spans. A Target replica makes them from round records, off the engine's step loop.

`tracer` gathers each request's records (`gathered`). Once the request has ended, `outcome` sums it up,
`budget` decides how much detail it keeps, and `spans` builds that. A gateway's own are made
by `gateway_trace`, `gateway_tracer` and `unanswered`.
"""
