"""The protocol of remote drafting, and the target's end of it, which runs in worker rank 0."""
