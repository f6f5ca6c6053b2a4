"""Which of the tokens that a colocated draft model has missed it reads, and when."""

from types import SimpleNamespace

from foredraft.engine.core.backlog import Backlogs

BLOCK = 4


class StandInScheduler:
    """The part of vLLM's scheduler that backlogs see. A request's blocks are named by its text so far."""

    def __init__(self, blocks=100, most_tokens=1000):
        self.requests = {}
        self.backlogs = Backlogs(self.requests, blocks, BLOCK, break_even=8, most_tokens=most_tokens)

    def step(self, drafts, new=(), finished=(), max_tokens=100):
        """Schedule every request. `new` has a name, a prompt and its cached tokens for each that begins."""
        for name in finished:
            del self.requests[name]
        scheduled = dict.fromkeys(self.requests, 1)
        for name, prompt, cached in new:
            self.requests[name] = SimpleNamespace(
                request_id=name,
                num_tokens=len(prompt),
                num_computed_tokens=cached,
                num_output_tokens=0,
                max_tokens=max_tokens,
                block_hashes=[prompt[:end].encode() for end in range(BLOCK, len(prompt) + 1, BLOCK)],
            )
            scheduled[name] = len(prompt) - cached
        step = SimpleNamespace(
            num_scheduled_tokens=scheduled,
            scheduled_new_reqs=[SimpleNamespace(req_id=name) for name, _, _ in new],
            finished_req_ids=set(finished),
        )
        self.backlogs.begin(step)
        read = self.backlogs.catch_up(step) if drafts else {}
        if not drafts:
            self.backlogs.skip(step)
        self.behind = self.backlogs.unsynced(step)
        for name, tokens in scheduled.items():
            request = self.requests[name]
            request.num_computed_tokens += tokens
            request.num_tokens = request.num_computed_tokens + 1
        return read


def test_the_shortest_backlog_is_read_first_and_a_step_reads_only_so_much():
    scheduler = StandInScheduler()
    scheduler.step(False, new=[("long", "a" * 50, 0), ("short", "b" * 10, 0)])
    assert scheduler.step(True) == {"short": (0, 10), "long": (0, 22)}
    assert scheduler.behind == {"long"}
    assert scheduler.step(True) == {}  # so that a round is timed
    assert scheduler.step(True) == {"long": (22, 52)}
    assert not scheduler.behind
    assert scheduler.step(True) == {}


def test_no_more_is_read_than_the_drafters_buffers_hold():
    scheduler = StandInScheduler(most_tokens=5)
    scheduler.step(False, new=[("one", "a" * 50, 0)])
    assert scheduler.step(True) == {"one": (0, 5)}
    assert scheduler.step(True) == {"one": (5, 10)}


def test_a_request_that_is_about_to_end_is_not_worth_it_but_its_cached_prefix_is():
    scheduler = StandInScheduler()
    scheduler.step(False, new=[("first", "a" * 20, 0)], max_tokens=1)
    assert scheduler.step(True) == {}
    read = scheduler.step(True, new=[("second", "a" * 12 + "b" * 8, 12)], finished=["first"], max_tokens=1)
    assert read == {"second": (0, 12)}


def test_missed_blocks_pass_to_later_requests_until_one_of_them_has_read_them():
    scheduler = StandInScheduler()
    prompt = "a" * 8 + "b" * 8 + "c"
    scheduler.step(True, new=[("read", "a" * 9, 0)])
    scheduler.step(False, new=[("skipped", prompt, 8)], finished=["read"])
    assert scheduler.step(True, new=[("half", prompt[:13], 12)], finished=["skipped"]) == {"half": (8, 12)}
    scheduler.step(True)
    assert scheduler.step(True, new=[("whole", prompt, 16)]) == {"whole": (12, 16)}
    scheduler.step(True)
    assert scheduler.step(True, new=[("again", prompt, 16)]) == {}


def test_a_prefix_that_requests_share_from_their_first_step_is_read_once():
    scheduler = StandInScheduler()
    scheduler.step(False, new=[("first", "a" * 12 + "b", 0), ("second", "a" * 12 + "cc", 12)])
    assert scheduler.step(True) == {"first": (0, 13), "second": (12, 14)}


def test_a_request_that_is_given_blocks_which_are_being_skipped_has_missed_them_too():
    scheduler = StandInScheduler()
    scheduler.step(False, new=[("first", "a" * 12 + "b", 0), ("second", "a" * 12 + "cc", 12)])
    assert scheduler.step(True, finished=["first"]) == {"second": (0, 14)}


def test_a_preempted_request_starts_anew():
    scheduler = StandInScheduler()
    scheduler.step(False, new=[("one", "a" * 20, 0)])
    assert scheduler.step(True, new=[("one", "a" * 21, 0)]) == {}
    assert not scheduler.behind


def test_no_more_blocks_are_remembered_than_the_cache_has_and_a_prefix_in_use_stays():
    scheduler = StandInScheduler(blocks=4)
    scheduler.step(False, new=[("0", "head0000x", 0)])
    for number in range(1, 20):
        scheduler.step(False, new=[(str(number), f"head{number:04}x", 4)], finished=[str(number - 1)])
    assert scheduler.step(True, new=[("old", "head0000x", 8)], finished=["19"]) == {"old": (0, 8)}
    scheduler.step(True)
    assert scheduler.step(True, new=[("older", "head0001x", 8)]) == {}
