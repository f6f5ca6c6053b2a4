"""The learner on one device: the model and the loss of `speculators`, an optimiser, and a buffer.

Traffic never ends, so the learning rate never decays. What is served is a moving average of the weights,
which gains what a decay would.
"""

import gc
import io
import json
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.memory import DRIVER_BYTES
from foredraft.cluster.policies.gate import Replay
from foredraft.drafters.checkpoints.blank import TRAINED_LENGTH
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.headers import SINGLE_FILE
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.batches import pack
from foredraft.drafters.learning.buffer import BufferLimits, Contents, ExampleBuffer
from foredraft.drafters.learning.examples import Encoded, Example
from foredraft.drafters.learning.learner import CheckpointFiles, NotANumberError, Trained
from foredraft.drafters.learning.model import TrainedDrafter, read_weights
from foredraft.drafters.learning.scoring import replay_example
from foredraft.drafters.learning.settings import training_config
from foredraft.drafters.learning.store import write_whole
from foredraft.drafters.learning.weights import NEVER_CHANGED, Weights, check_weights, drafted_ids

_CPU_STEP_TOKENS = 768
_GPU_STEP_TOKENS = 4096
_RATE_TIMES_WIDTH = 1.2  # a wider layer sums more inputs, and takes smaller steps
_HIGHEST_RATE = 5e-3
_SHARE_OF_RATE_IF_TRAINED = 0.25  # for a config's own drafter, which has more to lose
_WARM_UP_STEPS = 20
_AVERAGE_STEPS = 50  # about how many of the latest steps the served weights span
_WEIGHT_DECAY = 0.05
_LONGEST_GRADIENT = 1.0
_OLD_TRAFFIC_HALF_LIFE = 500  # requests, in the choice of the vocabulary
# These settings may differ between checkpoints that compute the same.
_DESCRIPTIVE_SETTINGS = ("speculators_config", "transformer_layer_config")


@dataclass(frozen=True)
class Teamwork:
    """A learner's place among the workers that train together."""

    device: torch.device
    rank: int = 0
    workers: int = 1
    share_gradients: Callable[[nn.Module], nn.Module] = lambda model: model


class DeviceLearner:
    """A `Learner`. With several workers, each has one, and all are called alike."""

    def __init__(self, pair: Pair, limits: BufferLimits, team: Teamwork) -> None:
        self._pair = pair
        self._team = team
        self._dtype = _fastest_dtype(team.device)
        self._drafter = TrainedDrafter(pair, team.device, self._dtype)
        row_width = (self._drafter.layers_read + 1) * self._drafter.width
        self._buffer = ExampleBuffer(limits, row_width, team.rank, team.workers)
        self._step_tokens = _CPU_STEP_TOKENS if team.device.type == "cpu" else _GPU_STEP_TOKENS
        self._rate = min(_RATE_TIMES_WIDTH / self._drafter.width, _HIGHEST_RATE)
        if not pair.config.starts_from_nothing:
            self._rate *= _SHARE_OF_RATE_IF_TRAINED

        from speculators.losses import resolve_loss_config

        self._loss = resolve_loss_config("kl_div", "eager")
        self.start_from(None)
        self._model = team.share_gradients(self._drafter.model)

    def add(self, examples: Sequence[tuple[int, Encoded]]) -> None:
        for number, encoded in examples:
            self._buffer.add(number, encoded)

    def contents(self) -> Contents:
        return self._buffer.contents()

    def start_from(self, weights: bytes | None) -> None:
        if weights is None and self._pair.config.starts_from_nothing:
            self._drafter.randomise()
        else:
            self._drafter.load(self._read(weights))
        trained = self._drafter.trained
        matrices = [parameter for parameter in trained.values() if parameter.dim() == 2]
        vectors = [parameter for parameter in trained.values() if parameter.dim() != 2]
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Muon(matrices, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(vectors, betas=(0.9, 0.95), weight_decay=0),
        ]
        self._average = {name: parameter.detach().clone() for name, parameter in trained.items()}
        self._steps = 0

    def choose_vocabulary(self) -> None:
        drafter = self._drafter
        if not (drafter.is_pruned and drafter.has_targets_head):
            return
        counts = np.zeros(drafter.vocab)
        examples = self._buffer.contents().requests
        for index, example in enumerate(self._buffer.training()):
            age = (examples - index) * self._team.workers
            weight = 1 + 4 * 0.5 ** (age / _OLD_TRAFFIC_HALF_LIFE)
            np.add.at(counts, example.tokens[example.prompt_rows :], weight)
        total = torch.from_numpy(counts).to(self._team.device)
        if self._team.workers > 1:
            torch.distributed.all_reduce(total)
        drafter.choose_vocabulary(total.cpu())

    def train(self, steps: int) -> Trained:
        tokens = 0
        losses = []
        for _ in range(steps):
            examples = self._buffer.draw(self._step_tokens)
            tokens += sum(len(example.tokens) for example in examples)
            losses.append(self._step(examples))
        return Trained(steps, tokens, sum(losses) / steps)

    def checkpoint(self) -> CheckpointFiles:
        return self._files(self._drafter.version(self._average))

    def convert(self, offered: CheckpointFiles) -> CheckpointFiles:
        with tempfile.TemporaryDirectory(prefix="foredraft-") as folder:
            Path(folder, "config.json").write_bytes(offered.config)
            Path(folder, SINGLE_FILE).write_bytes(offered.weights)
            pair = replace(self._pair, separate=replace(self._pair.drafter, name=folder, subfolder=None))
            try:
                settings = training_config(pair)
                weights = read_weights(pair.drafter)
            except (DeployError, UnreadError) as error:
                raise ValueError(str(error).replace(folder, "the checkpoint")) from None
        for key, own in self._drafter.config.items():
            if key not in _DESCRIPTIVE_SETTINGS and settings[key] != own:
                raise ValueError(f"its {key} is {settings[key]}, and that of the running drafter is {own}")

        first = self._drafter.first
        for borrowed in (NEVER_CHANGED, "lm_head.weight"):
            if borrowed not in first:
                weights.pop(borrowed, None)
        if NEVER_CHANGED in first:
            weights[NEVER_CHANGED] = first[NEVER_CHANGED]
        check_weights(weights, like=first, vocab=self._drafter.vocab)
        return self._files(weights)

    @torch.no_grad()
    def replay(self, weights: bytes | None) -> list[Replay]:
        examples = self._buffer.held_out()
        if weights is None and self._pair.config.starts_from_nothing:
            return [replay_example(each, _no_drafts(each)) for each in examples]

        version = self._read(weights)
        parameters = self._drafter.as_parameters(version)
        replays = []
        for example in examples:
            batch = pack([example], self._drafter.width, self._team.device, self._dtype)
            inputs = batch._asdict() | {"verifier_last_hidden_states": None, "ttt_steps": TRAINED_LENGTH}
            with self._computing():
                by_position = torch.func.functional_call(self._drafter.model, parameters, kwargs=inputs)
            drafts = torch.cat(by_position).cpu()  # [length, rows]
            if self._drafter.is_pruned:
                drafts = drafted_ids(version["d2t"])[drafts]
            replays.append(replay_example(example, drafts.numpy()))
        return replays

    def save_state(self, file: Path) -> None:
        state = {
            "version": self._drafter.version(self._average),
            "trained": {name: parameter.detach() for name, parameter in self._drafter.trained.items()},
            "average": self._average,
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "steps": self._steps,
        }
        serialised = io.BytesIO()
        torch.save(state, serialised)
        write_whole(file, serialised.getvalue())

    def load_state(self, file: Path) -> None:
        state = torch.load(file, map_location="cpu", weights_only=True)
        self._drafter.load(state["version"] | state["trained"])
        self._average = {name: tensor.to(self._team.device) for name, tensor in state["average"].items()}
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self._steps = state["steps"]

    def _step(self, examples: list[Example]) -> float:
        """Train on one batch, and return its loss."""
        batch = pack(examples, self._drafter.width, self._team.device, self._dtype)
        self._model.zero_grad()
        with self._computing():
            _, loss, _ = self._model(**batch._asdict(), ttt_steps=TRAINED_LENGTH, loss_config=self._loss)
        loss.backward()
        # The workers share their gradients, so all of them come to the same end here.
        gradient = nn.utils.clip_grad_norm_(self._drafter.trained.values(), _LONGEST_GRADIENT)
        if not math.isfinite(gradient):
            raise NotANumberError(f"the loss or its gradient was not a number, {self._steps:,} steps in")

        self._steps += 1
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = self._rate * min(self._steps / _WARM_UP_STEPS, 1)
            optimiser.step()
        share = max(1 / _AVERAGE_STEPS, 10 / (10 + self._steps))  # at first it keeps up with quick change
        for name, parameter in self._drafter.trained.items():
            self._average[name].lerp_(parameter.detach(), share)
        return float(loss.detach())

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Compute in bfloat16 where that is fast. The library would compile again for each batch's size."""
        in_bfloat16 = torch.autocast(self._team.device.type, torch.bfloat16, self._dtype is torch.bfloat16)
        without_notices = warnings.catch_warnings(action="ignore", category=FutureWarning)  # for the library
        with in_bfloat16, without_notices, torch.compiler.set_stance("force_eager"):
            yield

    def _read(self, weights: bytes | None) -> Weights:
        if weights is None:
            return self._drafter.first
        version = safetensors.torch.load(weights)
        check_weights(version, like=self._drafter.first, vocab=self._drafter.vocab)
        return version

    def _files(self, weights: Weights) -> CheckpointFiles:
        config = json.dumps(self._drafter.config, indent=2, sort_keys=True) + "\n"
        return CheckpointFiles(config.encode(), safetensors.torch.save(weights, metadata={"format": "pt"}))


def open_learner(
    pair: Pair, limits: BufferLimits, threads: int | None, gpu_share: float = 1
) -> DeviceLearner:
    """Return a learner that trains alone: on so many of the CPU's `threads`, or without any on the GPU."""
    if threads is not None:
        torch.set_num_threads(threads)
        return DeviceLearner(pair, limits, Teamwork(torch.device("cpu")))
    device = torch.device("cuda", 0)
    if gpu_share < 1:  # so that it runs out of memory itself, and not the drafter beside it
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(max(gpu_share - DRIVER_BYTES / gpu_bytes, 0.0), device)
    return DeviceLearner(pair, limits, Teamwork(device))


def free_the_device() -> None:
    """Give back the memory of learners that are no longer held."""
    gc.collect()
    torch.cuda.empty_cache()


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16, unless this is a CPU that would have to emulate it."""
    if device.type != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def _no_drafts(example: Example) -> np.ndarray:
    """Return drafts that are all wrong, which is plain decoding."""
    return np.full((TRAINED_LENGTH, len(example.tokens) - 1), -2)
