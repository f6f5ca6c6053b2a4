"""The learner and its coach, on the real model of `speculators` and features that transformers computes."""

import contextlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from foredraft.cluster.config import parse_config
from foredraft.cluster.policies.gate import acceptance_of
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.buffer import BufferLimits
from foredraft.drafters.learning.coach import Coach
from foredraft.drafters.learning.examples import Example
from foredraft.drafters.learning.keeper import Keeper
from foredraft.drafters.learning.learner import CheckpointFiles
from foredraft.drafters.learning.messages import CheckIn, VersionName
from foredraft.drafters.learning.training import open_learner
from tests.support import language, layouts
from tests.support.learning import prompts
from tests.support.models import TRAINED, byte_tokenizer

pytestmark = pytest.mark.engine

EAGLE3 = TRAINED["eagle3"]
IN_MEMORY = BufferLimits(1e9, 64)


@cache
def examples(topic):
    """Encoded examples of one topic, of which 10 are held out."""
    model = AutoModelForCausalLM.from_pretrained(EAGLE3.target, dtype=torch.float32)
    tokens = torch.tensor(
        byte_tokenizer()([language.continued(text, 40) for text in prompts(topic, 80)]).input_ids
    )
    states = model(tokens, output_hidden_states=True).hidden_states
    features = torch.cat([states[layer] for layer in (1, 2, 3, -1)], dim=-1).detach().bfloat16()
    bits = features.view(torch.int16).numpy()
    return [Example(str(n), 0, 7, n % 8 == 0, tokens[n].numpy(), bits[n]).encode() for n in range(80)]


def pair_of(drafter=None, **learning):
    speculation = {"method": "eagle3", "model": drafter and str(drafter)}
    args = {
        "model": EAGLE3.target,
        "speculation": speculation,
        "learning": {"directory": "unused", **learning},
    }
    return Pair.open(parse_config(args), Path())


def learner_with(pair, topic):
    learner = open_learner(pair, IN_MEMORY, threads=1)
    learner.add(list(enumerate(examples(topic))))
    return learner


def length_of(learner, weights):
    return acceptance_of(learner.replay(weights)).mean_accepted_length


def files_of(folder):
    return CheckpointFiles(
        Path(folder, "config.json").read_bytes(), Path(folder, "model.safetensors").read_bytes()
    )


@contextlib.contextmanager
def coached(directory, pair, limits=IN_MEMORY):
    """A coach, its learner, its keeper, and a function that runs it until it has nothing to do."""
    with contextlib.closing(Keeper(directory, "basis", keep=3)) as keeper:
        keeper.maintain()
        coach = Coach(pair.config.learning, "basis", keeper)
        learner = open_learner(pair, limits, threads=1)
        coach.begin(learner)

        def work():
            coach.settings = coach.settings.model_copy(update={"interval_s": 1e9})
            while True:
                coach.ruling = keeper.check_in(CheckIn("trainer", "basis", VersionName()))
                if not coach.take_a_turn():
                    break
            coach.settings = coach.settings.model_copy(update={"interval_s": 0})
            coach.take_a_turn()

        yield coach, learner, keeper, work


def test_the_configs_drafter_is_replayed_as_good_on_its_own_topic_and_poor_on_another():
    pair = pair_of(EAGLE3.drafter)
    assert length_of(learner_with(pair, "A"), None) > 3
    assert length_of(learner_with(pair, "D"), None) < 1.6


def test_a_drafter_of_another_library_is_trained_as_the_same_model_and_written_in_the_format_of_speculators(
    tmp_path,
):
    published = layouts.eagle3_with_layers()
    published.weights = {
        name.replace("layers.0.", "midlayer."): each for name, each in published.weights.items()
    }
    del published.weights["t2d"]
    theirs = learner_with(pair_of(published.save(tmp_path / "theirs")), "C")
    ours = learner_with(pair_of(EAGLE3.drafter), "C")
    assert theirs.replay(None) == ours.replay(None)
    assert theirs.checkpoint() == ours.checkpoint()


def test_the_vocabulary_follows_the_examples_and_a_saved_state_goes_on_where_it_was(tmp_path):
    pair = pair_of(draft_vocab_size=16)
    learner = learner_with(pair, "D")
    learner.choose_vocabulary()
    first = learner.train(5).loss
    learner.train(40)
    learner.save_state(tmp_path / "state")
    proposed = safetensors.torch.load(learner.checkpoint().weights)["t2d"].nonzero().flatten().tolist()
    assert set(byte_tokenizer()(language.LETTERS).input_ids) < set(proposed)

    resumed = learner_with(pair, "D")
    resumed.load_state(tmp_path / "state")
    assert resumed.checkpoint() == learner.checkpoint()
    assert resumed.train(1).loss < 0.7 * first


def test_a_checkpoint_of_another_shape_cannot_be_offered():
    learner = learner_with(pair_of(draft_vocab_size=32), "A")
    with pytest.raises(ValueError, match="its fc_norm is False, and that of the running drafter is True"):
        learner.convert(files_of(EAGLE3.drafter))
    with pytest.raises(ValueError, match="the checkpoint"):
        learner.convert(replace(learner.checkpoint(), weights=b"damaged"))


def test_the_coach_promotes_what_it_learns_and_a_loss_that_is_no_number_costs_only_progress(tmp_path):
    with coached(tmp_path, pair_of(epochs=20)) as (coach, learner, keeper, work):
        coach.take(examples("D"))
        work()
        assert keeper.status("r").in_use == 1
        good = learner.checkpoint()

        with torch.no_grad():
            learner._drafter.trained["fc.weight"][0, 0] = torch.nan
        coach.take(examples("D")[:4])
        work()
        assert "not a number" in coach.report.problem
        assert (keeper.status("r").in_use, learner.checkpoint()) == (1, good)

        coach.take(examples("D")[:4])
        work()
        assert coach.report.problem is None


def test_a_rollback_leaves_the_coach_what_it_has_learnt(tmp_path):
    with coached(tmp_path, pair_of(epochs=20)) as (coach, _, keeper, work):
        coach.take(examples("D"))
        work()
        assert keeper.roll_back() == 0
        coach.take(examples("D")[1:2])  # far too little to learn from anew
        work()
        assert keeper.status("r").in_use == 2


def test_a_buffer_that_cannot_be_written_is_a_problem_and_no_failure(tmp_path):
    (tmp_path / "file").touch()
    limits = replace(IN_MEMORY, directory=tmp_path / "file" / "buffer")
    with coached(tmp_path / "versions", pair_of(buffer_directory=limits.directory), limits) as parts:
        coach, _, _, work = parts
        coach.take(examples("D"))
        work()
    assert coach.report.problem == f"cannot write to {limits.directory}: Not a directory"
