"""The drafter's loop: read the targets' asks, run a forward pass, and send the answers."""

import logging
import queue
import selectors
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from foredraft.cluster.status import DraftServerStatus, OverlapStatus
from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.service.listener import Listener
from foredraft.drafters.service.model import HostedModel
from foredraft.drafters.wire.connection import Connection
from foredraft.drafters.wire.protocol import ProtocolError

_HALF_LOADED = -1  # the key of no version, so that every ask is refused

logger = logging.getLogger(__name__)


class DraftServer:
    """A draft model behind a socket, shared by every target that connects.

    `serve` runs the model and all established connections on its caller's thread. `status`,
    `seconds_in_pass`, `change_version` and `stop` are for other threads.
    """

    def __init__(
        self, model: HostedModel, host: str, secret: bytes, replica: str, node: str, overlap: bool = False
    ) -> None:
        self._batcher: Batcher[Connection] = Batcher(model, overlap)
        self._targets: list[Connection] = []
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # from other threads
        self._is_stopping = False
        self._busy_since: float | None = None
        self._busy_seconds = 0.0

        # Another thread writes a byte to this pair of sockets to end the loop's wait.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)

        self._listener = Listener(host, secret, replica, node, on_admit=self._admit)
        self.port = self._listener.port

    def status(self) -> DraftServerStatus:
        batcher = self._batcher
        state = batcher.state
        guesser = batcher.guesser
        peers = [target.peer for target in list(self._targets)]  # a copy, since the loop may change it
        overlap = None
        if guesser is not None:
            overlap = OverlapStatus(hits=guesser.hits, misses=guesser.misses, fan_out=guesser.fan_out)
        return DraftServerStatus(
            targets={peer.replica: peer.node for peer in peers if peer is not None},
            requests=len(state.requests),
            kv_blocks_used=state.used_blocks,
            kv_blocks=state.capacity.blocks,
            slots=state.capacity.slots,
            busy_seconds=self._busy_seconds,
            evictions=state.evictions,
            passes=batcher.passes,
            shared_passes=batcher.shared_passes,
            feature_rows=batcher.feature_rows,
            feature_bytes=batcher.feature_bytes,
            cached_tokens=state.cached_tokens,
            skipped_tokens=state.skipped_tokens,
            overlap=overlap,
        )

    @property
    def seconds_in_pass(self) -> float:
        """How long the loop's current turn has run, or 0 while it waits. It shows a pass that hangs."""
        busy_since = self._busy_since
        return 0.0 if busy_since is None else time.monotonic() - busy_since

    def change_version(self, key: int, load_weights: Callable[[], None]) -> Future[None]:
        """Have the loop call `load_weights` between two passes, and then answer asks for this version."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self._run_in_loop(partial(self._change_version, key, load_weights, done))
        return done

    def stop(self) -> None:
        """Make `serve` close every connection and return."""
        self._is_stopping = True
        self._wake_loop()

    def serve(self) -> None:
        """Answer the targets until `stop` is called."""
        try:
            self._loop()
        finally:
            self._listener.close()
            for target in list(self._targets):
                self._drop(target)

    def _loop(self) -> None:
        state = self._batcher.state
        guesser = self._batcher.guesser
        may_guess = False  # whether overlap may have a pass to run
        while not self._is_stopping:
            timeout = 0 if state.behind or may_guess else None
            events = self._selector.select(timeout)
            self._busy_since = time.monotonic()
            if guesser is not None and not events and not state.behind:
                may_guess = guesser.run_pass()  # idle time is no load, however it is spent
            else:
                self._handle(events)
                self._busy_seconds += self.seconds_in_pass
                may_guess = guesser is not None
            self._busy_since = None

    def _handle(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, _ in events:
            if key.fileobj is self._wakeup_reader:
                self._on_wakeup()
            else:
                self._read(key.data)
        self._send_answers()  # those that need no pass do not wait for one
        self._batcher.run_pass()
        self._send_answers()

    def _admit(self, target: Connection) -> None:
        """Hand a new target from its handshake's thread to the loop."""
        self._run_in_loop(partial(self._add_target, target))

    def _run_in_loop(self, errand: Callable[[], None]) -> None:
        self._errands.put(errand)
        self._wake_loop()

    def _wake_loop(self) -> None:
        self._wakeup_writer.send(b"!")

    def _on_wakeup(self) -> None:
        self._wakeup_reader.recv(1)
        try:
            errand = self._errands.get_nowait()
        except queue.Empty:  # the byte came from `stop`
            return
        errand()

    def _change_version(self, key: int, load_weights: Callable[[], None], done: Future[None]) -> None:
        try:
            load_weights()
        except Exception as error:
            self._batcher.use_version(_HALF_LOADED)
            done.set_exception(error)
        else:
            self._batcher.use_version(key)
            done.set_result(None)

    def _add_target(self, target: Connection) -> None:
        self._targets.append(target)
        self._selector.register(target.socket, selectors.EVENT_READ, data=target)

    def _read(self, target: Connection) -> None:
        try:
            frame = target.receive()
            if frame is not None:
                self._batcher.accept(target, frame)
            self._watch(target)
        except ProtocolError as error:
            logger.warning("Dropped a target: %s", error)
            self._drop(target)
        except ConnectionError:
            self._drop(target)

    def _send_answers(self) -> None:
        for target, answer in self._batcher.answers():
            try:
                target.send(answer)
                self._watch(target)
            except ConnectionError:
                self._drop(target)

    def _watch(self, target: Connection) -> None:
        """Wait for the target's next bytes, and also for room to write while part of an answer is unsent."""
        events = selectors.EVENT_READ
        if target.has_unsent:
            events |= selectors.EVENT_WRITE
        self._selector.modify(target.socket, events, data=target)

    def _drop(self, target: Connection) -> None:
        self._selector.unregister(target.socket)
        self._targets.remove(target)
        self._batcher.forget(target)
        target.close()
