"""The ways in which reading a checkpoint can fail."""


class UnreadError(Exception):
    """A fact about a checkpoint cannot be learnt on this machine. That says nothing against the checkpoint.

    A check that meets this error is skipped, and the message is given as the reason.
    """


class BadCheckpointError(Exception):
    """A checkpoint is absent or damaged.

    `Checkpoint` turns this into a `DeployError` that names the configuration's key.
    """


class HubAwayError(BadCheckpointError):
    """The hub gave no answer, or said to try again. `Checkpoint` turns this into a `PassingError`."""
