"""Background work that fails or hangs."""

import asyncio
import logging

import pytest

from foredraft.deployments.background import FailureLog, SharedCall


@pytest.fixture
def logged(caplog, monkeypatch):
    """A function that returns the lines of Serve's log."""
    monkeypatch.setattr(logging.getLogger("ray.serve"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("ray.serve"), "propagate", False)
    caplog.set_level(logging.INFO, "ray.serve")
    return lambda: caplog.messages


def test_each_cause_is_logged_once_and_then_the_recovery(logged):
    log = FailureLog("Polling")
    for error in [KeyError("a"), OSError("b"), KeyError("a"), None, None, KeyError("a")]:
        with log.guard():
            if error:
                raise error
    assert logged() == [
        "Polling failed, and will be tried again. KeyError: 'a'",
        "Polling failed, and will be tried again. OSError: b",
        "Polling works again.",
        "Polling failed, and will be tried again. KeyError: 'a'",
    ]


def test_failures_that_all_differ_do_not_flood_the_log(logged):
    log = FailureLog("Polling")
    for number in range(100):
        log.failed(OSError(number))
    assert (len(logged()), log.cause) == (20, "OSError: 99")


def test_a_call_that_hangs_is_made_once_and_outlives_those_who_gave_up_on_it():
    calls = []

    async def main():
        thawed = asyncio.Event()

        async def hang():
            calls.append("call")
            await thawed.wait()
            return len(calls)

        shared = SharedCall(hang)
        for _ in range(5):
            await shared.wait(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(shared.result(), 0.01)
        thawed.set()
        return [await shared.result(), await shared.result()]

    assert asyncio.run(main()) == [1, 2]
