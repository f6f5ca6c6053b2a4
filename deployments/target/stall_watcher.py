"""Watch a target's engine for steps, and act on what `cluster/policies/stall.py` makes of their absence.

All of this runs on the replica's event loop, about once a second. A step pays nothing for it.

Relies on vLLM's engine cores answering a utility call, such as `is_paused`, only between their steps.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from foredraft.cluster.policies import stall
from foredraft.cluster.policies.stall import Activity, Diagnosis, Health, Look, Silence, WaitingRequest
from foredraft.deployments.target.request_timing import TimedRequest
from foredraft.engine.launch.processes import EngineProcesses
from foredraft.telemetry.guard import Guard

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_STOPPED = Diagnosis(Health.HUNG, "the engine has stopped")

_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class WatchedCall:
    """An ongoing call, which the watcher may withdraw from the engine."""

    timed: TimedRequest
    wake: Callable[[], object]  # makes whoever serves the call look at `why_withdrawn`
    was_moved: bool
    began_at: float = field(default_factory=time.monotonic)
    why_withdrawn: str | None = None

    def as_waiting(self) -> WaitingRequest:
        """Return what the policy needs to know of the call."""
        return WaitingRequest(
            seconds_here=time.monotonic() - self.began_at,
            was_moved=self.was_moved,
            has_first_token=self.timed.first_token_ns > 0,
        )


class StallWatcher:
    """The watcher of one target, until that is hung or closed. It needs a running event loop.

    `latest_steps` is kept up to date by another thread, with each data-parallel engine's last step.
    `probe` makes one of those engines take a step, and `stall_s` returns the limit that is in force.
    """

    def __init__(
        self,
        engine: "AsyncLLM",
        processes: EngineProcesses,
        latest_steps: Mapping[int, int],
        probe: Callable[[int], Awaitable[None]],
        stall_s: Callable[[], float],
    ) -> None:
        self.diagnosis = Diagnosis(Health.WELL)
        self._engine = engine
        self._processes = processes
        self._latest_steps = latest_steps
        self._probe = probe
        self._stall_s = stall_s
        self._engines = range(engine.vllm_config.parallel_config.data_parallel_size)

        self._silence = Silence(by_engine=(None,) * len(self._engines))
        self._looked_at = time.monotonic()
        self._seen_steps: dict[int, int] = {}
        self._calls: set[WatchedCall] = set()
        self._overdue_answers = 0  # that `wait_for` is waiting for
        self._probes: dict[int, asyncio.Task[None]] = {}  # the latest, by engine
        self._probed: set[int] = set()  # the engines that have answered a probe since the last look
        self._ping: asyncio.Task[None] | None = None
        self._has_loop_answered = False  # since the last look

        self._guard = Guard(logger, "Could not check on the engine")
        self._task = asyncio.create_task(self._keep_looking())

    def close(self) -> None:
        """Stop watching. Any thread may call this."""
        loop = self._task.get_loop()
        if not loop.is_closed():
            loop.call_soon_threadsafe(self._cancel_tasks)

    @contextmanager
    def watching(
        self, timed: TimedRequest, wake: Callable[[], object], was_moved: bool
    ) -> Iterator[WatchedCall]:
        """Watch a call for the length of the block. Raises `ConnectionError` unless the target is well."""
        if self.diagnosis.health is not Health.WELL:
            raise ConnectionError(self.diagnosis.reason)
        call = WatchedCall(timed, wake, was_moved)
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.remove(call)

    async def wait_for(self, question: Coroutine[object, object, _Result]) -> _Result:
        """Return the engine's answer to a question, or raise `ConnectionError` once the engine is hung.

        An answer that is slow to come counts as work.
        """
        answer = asyncio.create_task(question)
        try:
            await asyncio.wait([answer], timeout=stall.look_seconds(self._stall_s()))
            if not answer.done():
                await self._wait_for_overdue(answer)
            has_succeeded = answer.done() and answer.exception() is None
            if not has_succeeded and self.diagnosis.health is Health.HUNG:
                # Killing a hung engine makes the question fail, with an error that does not say why.
                raise ConnectionError(self.diagnosis.reason)
            return answer.result()
        finally:
            answer.cancel()

    async def warm_up(self) -> None:
        """Have every engine do a first request's one-off work, for however long it shows signs of that."""

        async def probe_all() -> None:
            await asyncio.gather(*[self._probe(engine) for engine in self._engines])

        await self.wait_for(probe_all())
        self._probed.update(self._engines)
        self._look()

    async def _wait_for_overdue(self, answer: asyncio.Task[_Result]) -> None:
        self._overdue_answers += 1
        try:
            while not answer.done() and self.diagnosis.health is not Health.HUNG:
                await asyncio.wait([answer], timeout=stall.look_seconds(self._stall_s()))
        finally:
            self._overdue_answers -= 1

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(stall.look_seconds(self._stall_s()))
            with self._guard:
                self._look()

    def _look(self) -> None:
        stall_s = self._stall_s()
        if self.diagnosis.health is Health.HUNG:
            return
        if self._engine.errored:
            self._act_on(_STOPPED, stall_s)
            return
        self._silence = stall.after_look(self._silence, self._observe(stall_s), stall_s)
        self._question(stall.suspects(self._silence, stall_s))
        self._act_on(stall.judge(self._silence, stall_s), stall_s)

    def _observe(self, stall_s: float) -> Look:
        """Return what has happened since the last look."""
        now = time.monotonic()
        steps = dict(self._latest_steps)
        stepped = {engine for engine, step in steps.items() if step != self._seen_steps.get(engine)}
        look = Look(
            seconds=now - self._looked_at,
            has_work=self._engine.get_num_unfinished_requests() > 0 or self._overdue_answers > 0,
            stepped=frozenset(stepped | self._probed),
            activity=self._activity(stall_s),
        )
        self._looked_at = now
        self._seen_steps = steps
        self._probed = set()
        self._has_loop_answered = False
        return look

    def _activity(self, stall_s: float) -> Activity:
        """Return what the engine is doing. Finding that out takes time, so it is done only for a suspect."""
        if not stall.suspects(self._silence, stall_s):
            self._processes.forget_usage()
            return Activity.QUIET
        if self._has_loop_answered:
            return Activity.HALTED
        with self._guard:
            return self._processes.activity()
        return Activity.QUIET

    def _question(self, suspects: list[int]) -> None:
        """See that a probe is on its way to each suspect, and a ping to the step loops."""
        for engine in suspects:
            if engine not in self._probes or self._probes[engine].done():
                self._probes[engine] = asyncio.create_task(self._run_probe(engine))
        if suspects and (self._ping is None or self._ping.done()):
            self._ping = asyncio.create_task(self._run_ping())

    async def _run_probe(self, engine: int) -> None:
        with self._guard:
            await self._probe(engine)
            self._probed.add(engine)

    async def _run_ping(self) -> None:
        with self._guard:
            await self._engine.is_paused()
            self._has_loop_answered = True

    def _act_on(self, diagnosis: Diagnosis, stall_s: float) -> None:
        if diagnosis.health is not self.diagnosis.health:
            _log_change(diagnosis)
        self.diagnosis = diagnosis
        if diagnosis.health is Health.WELL:
            return
        is_hung = diagnosis.health is Health.HUNG
        for call in self._calls:
            if is_hung or not stall.may_stay(call.as_waiting(), self._silence, stall_s):
                call.why_withdrawn = diagnosis.reason
                call.wake()
        if not is_hung:
            return
        self._cancel_tasks()
        if diagnosis is not _STOPPED:
            # Serve may kill the replica before it has cleaned up, and a frozen process would keep its GPU.
            self._processes.kill()

    def _cancel_tasks(self) -> None:
        for task in (self._task, self._ping, *self._probes.values()):
            if task is not None:
                task.cancel()


def _log_change(diagnosis: Diagnosis) -> None:
    if diagnosis.health is Health.WELL:
        logger.warning("This target takes requests again, since its engine has taken a step.")
    elif diagnosis.health is Health.STALLED:
        logger.warning("This target is stalled, and takes no requests: %s.", diagnosis.reason)
    else:
        logger.error("This target must be replaced: %s.", diagnosis.reason)
