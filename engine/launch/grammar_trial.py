"""Try each new grammar in a process that may be lost, before the replica or its engine reads it.

No limit on size makes a grammar safe. One of a few hundred bytes can keep the scheduler from its next step
for minutes, and a long chain of `$ref`s overflows the stack of whichever process parses it. So a forked
process parses the grammar as vLLM will, compiles it, and follows it for a while. A timer ends that process if
a stage is too slow. The timer counts processor time, so that a busy machine refuses no more than an idle one.

The trial's vocabulary is the 256 bytes, with which an ordinary grammar takes milliseconds.

Relies on `SamplingParams.verify` parsing the grammar and choosing its backend, and on
`XgrammarBackend.compile_grammar` needing only what `_ByteBackend` sets.
"""

import asyncio
import contextlib
import faulthandler
import gc
import hashlib
import logging
import multiprocessing
import os
import pickle
import random
import signal
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
import xgrammar
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tokenizers import TokenizerLike
from vllm.utils.cache import LRUCache
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.structured_output.request import get_structured_output_key

from foredraft.engine.launch.sequence_checks import refusal

_PARSE_SECONDS = 0.75  # vLLM parses on the event loop that serves every request
_COMPILE_SECONDS = 5  # it compiles on threads, beside the engine's steps
_FOLLOW_SECONDS = 0.75  # it follows a grammar within each step
_ANSWER_SECONDS = 120  # by the clock, in case the process is stuck without using a processor
_EXIT_SECONDS = 1  # from the closing of its pipe until its exit code is known
_FOLLOWED_BYTES = 256
_REMEMBERED_GRAMMARS = 4096
# One in Lark's syntax, and a schema that xgrammar leaves to another backend.
_FIRST_GRAMMARS = (
    StructuredOutputsParams(grammar='start: "a"'),
    StructuredOutputsParams(json={"type": "integer", "multipleOf": 2}),
)

_BYTES = 256
_STOP_TOKEN = _BYTES
_FIRST_INHERITED_DESCRIPTOR = 3  # those below it are the standard streams


class _Outcome(Enum):
    PASSED = auto()
    FAILED = auto()  # the process crashed, or its timer ended it
    INTERRUPTED = auto()  # it was killed or stuck, which need not be the grammar's doing


class GrammarTrials:
    """The trials of one replica. Their process starts with the first, and again after each that ends it."""

    def __init__(self, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._has_passed: LRUCache[bytes, bool] = LRUCache(_REMEMBERED_GRAMMARS)  # by the grammar's digest
        self._turn = asyncio.Lock()
        self._process: _TrialProcess | None = None

    async def check(self, grammar: StructuredOutputsParams, field: str) -> None:
        """Raise `VLLMValidationError`, naming `field`, if the grammar would stop or stall the target.

        One that is merely wrong passes, and vLLM then says what is wrong with it.
        """
        pickled = pickle.dumps(grammar)
        digest = hashlib.sha256(pickled).digest()
        has_passed = self._has_passed.get(digest)
        if has_passed is None:
            await self._turn.acquire()  # a request whose client leaves gives up its place in this queue
            # A trial that has begun goes on, so that the next one does not read its answer.
            has_passed = await asyncio.shield(self._take_turn(pickled, digest))
        if not has_passed:
            raise refusal(
                field,
                "is too complex to follow without holding up other requests. Make the schema, pattern or "
                "grammar smaller or less ambiguous; it may come from `response_format` or `tools`.",
            )

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    async def _take_turn(self, pickled: bytes, digest: bytes) -> bool:
        """Return whether a grammar passes, and end the turn that the caller has acquired."""
        try:
            if digest in self._has_passed:  # another request has had it tried meanwhile
                return self._has_passed[digest]
            outcome = await self._run_trial(pickled)
            if outcome is _Outcome.INTERRUPTED:
                # Only once more, since a grammar that exhausts memory is killed every time.
                outcome = await self._run_trial(pickled)
            has_passed = outcome is _Outcome.PASSED
            if outcome is not _Outcome.INTERRUPTED:
                self._has_passed[digest] = has_passed
            return has_passed
        finally:
            self._turn.release()

    async def _run_trial(self, pickled: bytes) -> _Outcome:
        if self._process is None or not self._process.is_alive():
            self.close()
            self._process = _TrialProcess(self._config, self._tokenizer)
        outcome = await asyncio.to_thread(self._process.run_trial, pickled)
        if outcome is not _Outcome.PASSED:
            self.close()
        return outcome


class _TrialProcess:
    """A fork of this process that tries grammars. A new interpreter would take seconds to import vLLM."""

    def __init__(self, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, config, tokenizer), daemon=True)
        self._process.start()
        other_end.close()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def run_trial(self, pickled_grammar: bytes) -> _Outcome:
        """Have the process try a grammar, and wait until it answers or ends."""
        try:
            self._connection.send_bytes(pickled_grammar)
            if not self._connection.poll(_ANSWER_SECONDS):
                return _Outcome.INTERRUPTED
            self._connection.recv_bytes()
        except (EOFError, OSError):
            self._process.join(_EXIT_SECONDS)
            was_killed = self._process.exitcode in (-signal.SIGKILL, -signal.SIGTERM)
            return _Outcome.INTERRUPTED if was_killed else _Outcome.FAILED
        return _Outcome.PASSED

    def close(self) -> None:
        """End the process. `multiprocessing` collects it later, so that nothing waits here."""
        self._process.kill()
        self._connection.close()


def _serve(connection: Connection, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
    """The forked process: try each grammar that arrives, until the replica is gone."""
    try:
        _leave_the_replica(connection.fileno())
        _warm_up(config, tokenizer)
        while True:
            grammar = pickle.loads(connection.recv_bytes())
            with contextlib.suppress(Exception):
                _try_grammar(grammar, config, tokenizer)
            _end_after(0)
            connection.send_bytes(b"")
    finally:
        os._exit(0)  # runs none of the replica's clean-up


def _leave_the_replica(kept_descriptor: int) -> None:
    """Let go of what the fork shares with the replica. Its open sockets would hide the replica's death."""
    gc.freeze()
    logging.disable()
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    last_descriptor = max(int(entry.name) for entry in Path("/dev/fd").iterdir())
    os.closerange(_FIRST_INHERITED_DESCRIPTOR, kept_descriptor)
    os.closerange(kept_descriptor + 1, last_descriptor + 1)


def _warm_up(config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
    """Have vLLM do untimed what it does for its first grammar, such as converting a Mistral tokenizer."""
    for grammar in _FIRST_GRAMMARS:
        with contextlib.suppress(Exception):  # not every backend takes every kind
            _parse(grammar, config, tokenizer)


def _parse(grammar: StructuredOutputsParams, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
    params = SamplingParams(structured_outputs=grammar)
    params.verify(config.model_config, None, config.structured_outputs_config, tokenizer)


def _end_after(processor_seconds: float) -> None:
    """Have the system end this process once it has computed for so much longer. 0 stops the timer."""
    signal.setitimer(signal.ITIMER_PROF, processor_seconds)


def _try_grammar(
    grammar: StructuredOutputsParams, config: VllmConfig, tokenizer: TokenizerLike | None
) -> None:
    _end_after(_PARSE_SECONDS)
    _parse(grammar, config, tokenizer)
    if not str(grammar._backend).startswith("xgrammar"):
        return  # the other backends limit their own work
    _end_after(_COMPILE_SECONDS)
    backend = _ByteBackend(config, tokenizer, _BYTES + 1)  # type: ignore[arg-type]  # it reads no tokenizer
    compiled = backend.compile_grammar(*get_structured_output_key(grammar))
    _end_after(_FOLLOW_SECONDS)
    _follow(compiled)


class _ByteBackend(XgrammarBackend):
    """vLLM's XGrammar backend, for a vocabulary of single bytes and a stop token."""

    def __post_init__(self) -> None:
        vocabulary = [bytes([byte]) for byte in range(_BYTES)] + [b"<stop>"]
        tokens = xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[_STOP_TOKEN])
        self.compiler = xgrammar.GrammarCompiler(tokens, max_threads=1, cache_enabled=False)
        self.full_vocab_compiler = self.compiler
        self.disable_any_whitespace = self.vllm_config.structured_outputs_config.disable_any_whitespace
        self.num_speculative_tokens = 0


def _follow(grammar: StructuredOutputGrammar) -> None:
    """Write random bytes that the grammar allows, asking for its mask before each, as a step does."""
    rng = random.Random(0)
    bitmask = torch.empty(xgrammar.get_bitmask_shape(1, _BYTES + 1), dtype=torch.int32)
    for _ in range(_FOLLOWED_BYTES):
        grammar.fill_bitmask(bitmask, 0)
        bits = np.unpackbits(bitmask.numpy().view(np.uint8), count=_BYTES, bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        if not allowed:
            return
        grammar.accept_tokens("trial", [rng.choice(allowed)])
