"""How the gateways of one application act as one: in its queue's limit, its routing and its counts.

One of the application's own gateways is the *lead*, and keeps the `ledger.py`. A few times a second, every
gateway sends it a `Report` and gets back a `Share`, which `messages.py` defines. `member.py` does that, and
reaches the lead through `link.py`. The gateways of a door are members too.

The ledger holds nothing that the next reports would not bring back. So a lead may die at any time, and a
member that cannot reach it goes on by itself with an equal part of the queue.
"""
