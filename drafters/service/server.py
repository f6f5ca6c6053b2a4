"""The drafter's socket: admit targets that hold the secret, and feed their asks to the batcher."""

import contextlib
import logging
import queue
import selectors
import socket
import threading
import time

from foredraft.cluster.status import DraftServerStatus
from foredraft.drafters.service.batcher import Batcher
from foredraft.drafters.service.model import Model
from foredraft.drafters.wire.connection import Connection
from foredraft.drafters.wire.protocol import ProtocolError

_MOST_HANDSHAKES = 64

logger = logging.getLogger(__name__)


class DraftServer:
    """`serve` runs the model and all established connections on one thread. Handshakes have their own."""

    def __init__(
        self, model: Model, host: str, secret: bytes, replica: str, node: str, overlap: bool = False
    ) -> None:
        self._batcher = Batcher(model, overlap)
        self._identity = (secret, replica, node)
        self._listener = socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        self.port: int = self._listener.getsockname()[1]
        self._targets: list[Connection] = []
        self._admitted: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._bell, self._ringer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._stopping = False
        self._busy_since: float | None = None
        self._busy_seconds = 0.0
        threading.Thread(target=self._listen, name="foredraft-listen", daemon=True).start()

    def status(self) -> DraftServerStatus:
        batcher, state, guesser = self._batcher, self._batcher.state, self._batcher.guesser
        return DraftServerStatus.model_validate(
            {
                "targets": {
                    target.peer.replica: target.peer.node for target in list(self._targets) if target.peer
                },
                "requests": len(state.requests),
                "kv_blocks_used": state.used_blocks,
                "kv_blocks": state.capacity.blocks,
                "slots": state.capacity.slots,
                "busy_seconds": self._busy_seconds,
                "evictions": state.evictions,
                "passes": batcher.passes,
                "shared_passes": batcher.shared_passes,
                "feature_rows": batcher.feature_rows,
                "feature_bytes": batcher.feature_bytes,
                "cached_tokens": state.cached_tokens,
                "skipped_tokens": state.skipped_tokens,
                "overlap": guesser
                and {"hits": guesser.hits, "misses": guesser.misses, "fan_out": guesser.fan_out},
            }
        )

    @property
    def seconds_in_pass(self) -> float:
        return time.monotonic() - (self._busy_since or time.monotonic())

    def stop(self) -> None:
        self._stopping = True
        self._ringer.send(b"!")

    def serve(self) -> None:
        state, guesser, may_guess = self._batcher.state, self._batcher.guesser, False
        try:
            while not self._stopping:
                ready = self._selector.select(0 if state.behind or may_guess else None)
                self._busy_since = time.monotonic()
                if guesser and not (ready or state.behind):  # idle time is no load, however it is spent
                    may_guess, self._busy_since = guesser.run_pass(), None
                    continue
                for key, _ in ready:
                    self._admit() if key.data is None else self._read(key.data)
                self._answer()
                self._batcher.run_pass()
                self._answer()
                self._busy_seconds, self._busy_since = self._busy_seconds + self.seconds_in_pass, None
                may_guess = guesser is not None
        finally:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
            for target in list(self._targets):
                self._drop(target)

    def _listen(self) -> None:
        while self._handshakes.acquire():
            try:
                peer, _ = self._listener.accept()
            except OSError:
                if self._stopping or self._listener.fileno() < 0:
                    return
                self._handshakes.release()
            else:
                threading.Thread(target=self._shake_hands, args=(peer,), daemon=True).start()

    def _shake_hands(self, peer: socket.socket) -> None:
        try:
            target = Connection(peer)
            target.authenticate(*self._identity, as_drafter=True)
            self._admitted.put(target)
            self._ringer.send(b"!")
        except OSError as error:
            logger.warning("Refused a connection: %s", error)
            peer.close()
        finally:
            self._handshakes.release()

    def _admit(self) -> None:
        self._bell.recv(1)
        with contextlib.suppress(queue.Empty):
            self._targets.append(target := self._admitted.get_nowait())
            self._selector.register(target.socket, selectors.EVENT_READ, target)

    def _read(self, target: Connection) -> None:
        try:
            if frame := target.receive():
                self._batcher.accept(target, frame)
            self._watch(target)
        except ConnectionError as error:
            if isinstance(error, ProtocolError):
                logger.warning("Dropped a target: %s", error)
            self._drop(target)

    def _answer(self) -> None:
        for target, answer in self._batcher.answers():
            try:
                target.send(answer)
                self._watch(target)
            except ConnectionError:
                self._drop(target)

    def _watch(self, target: Connection) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if target.has_unsent else 0)
        self._selector.modify(target.socket, events, target)

    def _drop(self, target: Connection) -> None:
        self._selector.unregister(target.socket)
        self._targets.remove(target)
        self._batcher.forget(target)
        target.close()
