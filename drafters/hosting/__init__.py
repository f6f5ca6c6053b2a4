"""vLLM's own speculators: hosted alone in a Drafter replica, and subclassed in a target's worker."""
