"""The protocol of remote drafting, and the target's end of it, which runs in worker rank 0.

From the step loop down to the socket:

- `steps` and `features` read a step's results from the device, and `projection` shrinks its hidden states.
- `session` works out what the drafter has not been told yet, and puts that in an ask.
- `link` exchanges the ask for an answer within a deadline, over the connection that `dialer` has opened.
- `connection` moves frames, and `protocol` defines them. The drafter's end uses these two as well.
"""
