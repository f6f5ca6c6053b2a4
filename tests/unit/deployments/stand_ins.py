"""Stand-ins that several of these tests share."""


class StandInClock:
    """A clock that moves only when a test sets `now`."""

    def __init__(self, now=0.0):
        self.now = now

    def __call__(self):
        return self.now
