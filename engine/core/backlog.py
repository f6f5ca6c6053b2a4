"""The tokens that a colocated draft model has missed, and when it reads them after all.

A draft model needs nothing but tokens, so it can skip any step, prompts included, and *catch up* when its
drafts are wanted again. A request's *backlog* runs from the first token that the drafter missed. Blocks that
were filled meanwhile enter the prefix cache without the drafter's part. So they are remembered, and a later
request that is given them starts with a backlog.

Relies on a request's `block_hashes` naming its full blocks in order, on a preempted request coming back as a
new one, and on being asked before a step is added to its requests' `num_computed_tokens`.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foredraft.engine.core.skipping import NO_REQUESTS
from foredraft.engine.marks import TokenRange

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

# Roughly, the tokens that a drafter reads in the time that its drafts save a lone request on each token.
_BREAK_EVEN_ON_CPU = 32
_BREAK_EVEN_ON_GPU = 512
_BREAK_EVENS_PER_STEP = 4  # which take about as long to read as a plain step takes


@dataclass
class _Backlog:
    request: "Request"
    start: int
    remembered_blocks: int = 0  # of the request's, those that have been looked at for `_missed_blocks`
    cached_tokens: int = 0  # that the request found in the prefix cache, if the backlog starts among them

    @property
    def tokens(self) -> int:
        tokens: int = self.request.num_computed_tokens - self.start
        return max(tokens, 0)


class Backlogs:
    """The backlog of each of the scheduler's `requests`, in a cache of `blocks` of `block_size` tokens.

    The drafter reads at most `most_tokens` in one pass.
    """

    def __init__(
        self,
        requests: Mapping[str, "Request"],
        blocks: int,
        block_size: int,
        break_even: int,
        most_tokens: int,
    ) -> None:
        self._requests = requests
        self._most_blocks = blocks
        self._block_size = block_size
        self._break_even = break_even
        self._tokens_per_step = min(_BREAK_EVENS_PER_STEP * break_even, most_tokens)
        self._backlogs: dict[str, _Backlog] = {}
        self._missed_blocks: OrderedDict[bytes, None] = OrderedDict()  # their hashes, the stalest first
        self._has_just_read = False

    def begin(self, step: "SchedulerOutput") -> None:
        """Note which requests have ended or begun. Call it first, even for a step without tokens."""
        for request_id in step.finished_req_ids or ():
            self._close(request_id)
        for new in step.scheduled_new_reqs:
            self._close(new.req_id)
        self._pass_on_missed_blocks(step, skipped_tokens={})

    def catch_up(self, step: "SchedulerOutput") -> dict[str, TokenRange]:
        """Choose what the drafter reads before it drafts in `step`. The shortest backlogs go first.

        Once it drafts for some request it reads in every other step only, which leaves rounds to be timed.
        """
        batch = len(step.num_scheduled_tokens)
        backlogs = [self._backlogs[request_id] for request_id in self.unsynced(step)]
        if self._has_just_read and len(backlogs) < batch:
            self._has_just_read = False
            return {}
        ranges = {}
        room = self._tokens_per_step
        for backlog in sorted(backlogs, key=lambda each: (each.tokens, each.request.request_id)):
            read_range = self._take(backlog, min(room, self._tokens_worth_reading(backlog, batch)))
            if read_range.end > read_range.start:
                ranges[backlog.request.request_id] = read_range
                room -= read_range.end - read_range.start
                self._note_read(backlog.request, read_range)
            if not room:
                break
        self._has_just_read = bool(ranges)
        return ranges

    def unsynced(self, step: "SchedulerOutput") -> frozenset[str]:
        """The requests of `step` that have a backlog."""
        if not self._backlogs:
            return NO_REQUESTS
        return frozenset(self._backlogs.keys() & step.num_scheduled_tokens.keys())

    def skip(self, step: "SchedulerOutput") -> None:
        """Note that the drafter skips `step`."""
        for request_id in step.num_scheduled_tokens.keys() - self._backlogs.keys():
            request = self._requests[request_id]
            self._backlogs[request_id] = _Backlog(request, start=_settled_tokens(request))
        # One new request may be given blocks that another fills in this step.
        self._pass_on_missed_blocks(step, skipped_tokens=step.num_scheduled_tokens)

    def _tokens_worth_reading(self, backlog: _Backlog, batch: int) -> int:
        """All, if enough tokens may yet come for drafts to repay that, and else those of a cached prefix.

        A prefix is read in any case, since the requests that follow may be given it too.
        """
        request = backlog.request
        tokens_to_come = request.max_tokens - request.num_output_tokens
        if backlog.tokens * batch <= self._break_even * tokens_to_come:
            return backlog.tokens
        return max(backlog.cached_tokens - backlog.start, 0)

    def _take(self, backlog: _Backlog, tokens: int) -> TokenRange:
        """Take at most so many tokens off a backlog, and close it if none is left."""
        start = backlog.start
        if tokens == backlog.tokens:
            del self._backlogs[backlog.request.request_id]
            return TokenRange(start, start + tokens)
        backlog.start = max(start, min(start + tokens, _settled_tokens(backlog.request)))
        return TokenRange(start, backlog.start)

    def _note_read(self, request: "Request", read_range: TokenRange) -> None:
        """Count the blocks that a range completes as read, for every request that shares them."""
        first_block = read_range.start // self._block_size
        blocks = request.block_hashes[first_block : read_range.end // self._block_size]
        if not blocks:
            return
        for block in blocks:
            self._missed_blocks.pop(block, None)
        for other in self._backlogs.values():
            is_in_reach = first_block * self._block_size <= other.start < other.cached_tokens
            if not is_in_reach or other.request is request:
                continue
            index = other.start // self._block_size
            own_blocks = other.request.block_hashes[index : other.cached_tokens // self._block_size]
            for own, read in zip(own_blocks, blocks[index - first_block :], strict=False):
                if own != read:
                    break
                index += 1
                other.start = index * self._block_size

    def _pass_on_missed_blocks(self, step: "SchedulerOutput", skipped_tokens: Mapping[str, int]) -> None:
        """Start each new request's backlog at the first missed block that it found in the cache."""
        if not step.scheduled_new_reqs:
            return
        for request_id, backlog in self._backlogs.items():
            self._remember_blocks(backlog, skipped_tokens.get(request_id, 0))
        if not self._missed_blocks:
            return
        for new in step.scheduled_new_reqs:
            request = self._requests[new.req_id]
            cached_tokens = request.num_computed_tokens
            for index, block in enumerate(request.block_hashes[: cached_tokens // self._block_size]):
                if block in self._missed_blocks:
                    start = index * self._block_size
                    self._backlogs[new.req_id] = _Backlog(request, start, cached_tokens=cached_tokens)
                    break

    def _close(self, request_id: str) -> None:
        backlog = self._backlogs.pop(request_id, None)
        if backlog is not None:
            self._remember_blocks(backlog, backlog.request.num_tokens)

    def _remember_blocks(self, backlog: _Backlog, further_tokens: int) -> None:
        """Add to `_missed_blocks` those of a backlog, and of so many tokens after it."""
        first = max(backlog.start // self._block_size, backlog.remembered_blocks)
        end = (backlog.request.num_computed_tokens + further_tokens) // self._block_size
        blocks = backlog.request.block_hashes[first:end]
        backlog.remembered_blocks = first + len(blocks)
        for block in reversed(blocks):  # a prefix outlasts what follows it, as in the cache
            self._missed_blocks[block] = None
            self._missed_blocks.move_to_end(block)
        while len(self._missed_blocks) > self._most_blocks:
            self._missed_blocks.popitem(last=False)


def backlogs_for(scheduler: "Scheduler") -> Backlogs | None:
    """The backlogs of a scheduler's requests, or None if its colocated draft model cannot catch up.

    It can only if a request keeps all its blocks, whole, on every rank. With a sliding window, the places of
    its early tokens may belong to another request by then. A KV connector would export the prompts that it
    has put off, and the other end would take them for read.
    """
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    config = scheduler.vllm_config
    groups = scheduler.kv_cache_config.kv_cache_groups
    keeps_blocks = all(group.manager_cls is FullAttentionManager for group in groups)
    has_stages = config.parallel_config.world_size > config.parallel_config.tensor_parallel_size
    if not keeps_blocks or has_stages or scheduler.dcp_world_size > 1 or scheduler.connector is not None:
        return None
    on_cpu = config.device_config.device_type == "cpu"
    return Backlogs(
        scheduler.requests,
        blocks=scheduler.kv_cache_config.num_blocks,
        block_size=scheduler.hash_block_size,
        break_even=_BREAK_EVEN_ON_CPU if on_cpu else _BREAK_EVEN_ON_GPU,
        most_tokens=scheduler.max_num_scheduled_tokens,
    )


def _settled_tokens(request: "Request") -> int:
    """The computed tokens that are sure to stay, and are not drafts of a step that is still in flight."""
    tokens: int = min(request.num_computed_tokens, request.num_tokens)
    return tokens
