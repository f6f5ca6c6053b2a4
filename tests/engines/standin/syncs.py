"""Count the calls that would make the host wait for a GPU.

Every tensor counts as the device's, unless it came from NumPy, from a buffer, or from a factory that was
given no device. Tensor calls are watched in Foredraft's code, and waits on events and streams in anyone's. A
copy to the host that does not wait delivers rubbish until something does.
"""

import sys
import threading
import time

import torch
from torch.overrides import TorchFunctionMode

_DEVICE_CODE = ("foredraft.engine.cpu", "foredraft.kernels", "vllm.v1.worker.cpu")  # in place of kernels
_FACTORIES = {"empty", "zeros", "ones", "full", "arange", "tensor", "as_tensor"}
_READS = {"tolist", "item", "numpy", "cpu", "__array__", "__bool__", "__int__", "__index__", "__float__"}
_READS |= {"nonzero", "unique", "masked_select", "equal"}  # their result's shape or type depends on the data

waits = []  # as "module: call"
_in_flight = []  # copies to the host: where each goes, and what it will hold
_step_thread = threading.current_thread()


def _caller():
    frame = sys._getframe(1)
    while True:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("torch", __name__)):
            return module
        frame = frame.f_back


def _mark(tensor, memory):
    tensor.untyped_storage().host_memory = memory
    return tensor


def _host_memory(tensor):
    """Either "pinned" or "pageable", or None for the device's."""
    return getattr(tensor.untyped_storage(), "host_memory", None)


def _wait(call):
    if threading.current_thread() is _step_thread:
        waits.append(f"{_caller()}: {call}")
    while _in_flight:
        destination, values = _in_flight.pop(0)
        with torch.inference_mode():
            destination.copy_(values)


def _start_copy_to_host(destination, source):
    _in_flight.append((destination, source.clone()))
    return destination.fill_(111)


def _move(tensor, moved, args, kwargs):
    """`tensor.to(...)`. A runner's device is a `torch.device`, and the host is spelt "cpu"."""
    where = kwargs.get("device", args[0] if args else None)
    memory = _host_memory(tensor)
    non_blocking = kwargs.get("non_blocking")
    if isinstance(where, torch.device) and memory:
        if not (non_blocking and memory == "pinned"):
            _wait("a copy to the device")
        return moved.clone()
    if where == "cpu" and not memory:
        if non_blocking:
            return _start_copy_to_host(_mark(moved.clone(), "pinned"), moved)
        _wait("a copy to the host")
        return _mark(moved.clone(), "pageable")
    return moved


def _indexes_from_host(index):
    parts = index if isinstance(index, tuple) else (index,)
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    return any(isinstance(part, list) for part in parts) or any(
        part.dtype == torch.bool or _host_memory(part) for part in tensors
    )


class Watch(TorchFunctionMode):
    """While it is entered, tensor calls in Foredraft's code that would wait are added to `waits`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        caller = _caller()
        if not caller.startswith("foredraft.") or caller.startswith(_DEVICE_CODE):
            return function(*args, **kwargs)
        if name in _READS and not _host_memory(args[0]):
            _wait(name)
        result = function(*args, **kwargs)
        if name in _FACTORIES and kwargs.get("device") is None:
            return _mark(result, "pinned" if "pin_memory" in kwargs else "pageable")
        if name in ("tensor", "as_tensor"):
            _wait("a copy to the device")
        elif name == "to":
            return _move(args[0], result, args[1:], kwargs)
        elif name == "copy_" and bool(_host_memory(args[0])) != bool(_host_memory(args[1])):
            if not (kwargs.get("non_blocking") and "pinned" in map(_host_memory, args[:2])):
                _wait("copy_")
            elif _host_memory(args[0]):
                _start_copy_to_host(*args[:2])
        elif name in ("__getitem__", "__setitem__") and not _host_memory(args[0]):
            if _indexes_from_host(args[1]):
                _wait("an index from the host")
        elif args and isinstance(args[0], torch.Tensor) and isinstance(result, torch.Tensor):
            _mark(result, _host_memory(result) or (_host_memory(args[0]) and "pageable"))
        return result


class Event:
    """An event on the device's stream. It keeps the host's time, and a wait for it is counted."""

    def __init__(self, *args, **kwargs):
        self._at = 0.0

    def record(self, stream=None):
        self._at = time.perf_counter()

    def wait(self, stream=None):
        """Makes a stream wait, and not the host."""

    def query(self):
        return False

    def synchronize(self):
        _wait("an event")

    def elapsed_time(self, later):
        return 1e3 * (later._at - self._at)


def _from_host(make):
    def make_and_mark(*args, **kwargs):
        tensor = make(*args, **kwargs)
        return tensor if _caller().startswith(_DEVICE_CODE) else _mark(tensor, "pageable")

    return make_and_mark


def install():
    global _step_thread
    _step_thread = threading.current_thread()
    torch.compiler.set_stance("force_eager")  # else it would compile `Watch` into vLLM's small functions
    current_stream = torch.cuda.current_stream

    def watched_stream(*args, **kwargs):
        stream = current_stream()
        stream.synchronize = lambda: _wait("a stream")
        return stream

    torch.Event = Event
    torch.cuda.Event = Event
    for module in (torch.cuda, torch.accelerator):
        module.current_stream = watched_stream
        module.synchronize = lambda device=None: _wait("the device")
    torch.cuda.set_device = lambda device: None
    torch.from_numpy = _from_host(torch.from_numpy)
    torch.frombuffer = _from_host(torch.frombuffer)
