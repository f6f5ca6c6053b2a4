"""The `learning` section, and where its trainer goes."""

import pickle

import pytest

from foredraft.cli.plan import parse_nodes
from foredraft.cli.sweep.settings import PLAIN
from foredraft.cluster.config import parse_config
from foredraft.cluster.config.application import takes_every_setting
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import CPU, Node
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.placement.seating import place
from foredraft.cluster.placement.threads import cpu_threads
from foredraft.deployments.changing.printing import printed_entry
from foredraft.deployments.startup.actor_options import actor_options

LEARNING = {"model": "org/tuned", "hardware": "mi300x", "speculation": "eagle3", "learning.directory": "d"}


def planned(nodes="mi300x:1", **changes):
    fleet = parse_nodes(nodes)
    specs = deployment_specs(parse_config(LEARNING | changes), fleet)
    return {spec.name: spec for spec in specs}, place(specs, fleet)


def gpus_of(placement, deployment):
    return [seat.gpus for seat in placement.seats if seat.deployment == deployment]


def test_without_the_section_nothing_learns_and_a_config_is_written_as_before():
    config = parse_config({})
    assert config.learning is None
    assert "learning" not in config.as_written()
    assert [spec.name for spec in deployment_specs(config, [])] == ["Target"]


def test_the_config_of_an_application_from_before_learning_can_still_be_changed():
    earlier = parse_config({})
    del earlier.__dict__["learning"]
    unpickled = pickle.loads(pickle.dumps(earlier))
    assert unpickled.learning is None
    assert takes_every_setting(unpickled)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speculation": "suffix"}, "only an EAGLE-3 drafter can learn, and the method is suffix"),
        ({"learning.directory": " "}, "learning.directory: expected a folder"),
        ({"learning.epocs": 2}, "unknown key 'epocs'.*epochs"),
        ({"learning.keep": 1}, "learning.keep"),
        ({"learning.trainer": {"workers": 2, "gpus": 0.5}}, "2 workers need a whole GPU each"),
        ({"target.engine_args.pipeline_parallel_size": 2}, "only tensor parallel"),
        ({"target.engine_args.decode_context_parallel_size": 2}, "only tensor parallel"),
        ({"speculation": {"model": "a-eagle3"}, "learning.draft_vocab_size": 99}, "has its own already"),
    ],
)
def test_what_cannot_learn_is_refused_with_its_cause(change, message):
    with pytest.raises(DeployError, match=message):
        parse_config(LEARNING | change)


def test_a_trainer_takes_a_gpu_or_shares_one_with_a_drafter():
    _, whole = planned(**{"target.min_replicas": 7})
    assert not whole.problems
    assert gpus_of(whole, "Trainer")[0] not in gpus_of(whole, "Target")
    _, shared = planned(placement="disaggregated", drafter={"gpus": 0.5}, **{"learning.trainer.gpus": 0.5})
    assert gpus_of(shared, "Trainer") == gpus_of(shared, "Drafter")


def test_several_workers_are_planned_on_one_node_and_left_to_ray_train_to_reserve():
    specs, placement = planned("mi300x:2", **{"learning.trainer.workers": 4, "target.min_replicas": 12})
    assert not placement.problems
    assert [len(gpus) for gpus in gpus_of(placement, "Trainer")] == [4]
    assert "num_gpus" not in actor_options(specs["Trainer"], placement.order["Trainer"])
    assert "lower learning.trainer.workers" in planned(**{"learning.trainer.workers": 9})[1].problems[0]


def test_a_full_node_is_told_of_the_cpu_where_the_trainer_reserves_cores():
    full = {"target.tensor_parallel_size": 8}
    (problem,) = planned(**full)[1].problems
    assert "the trainer takes 1" in problem
    assert "learning.trainer.hardware: cpu" in problem
    specs, placement = planned(**full, **{"learning.trainer.hardware": "cpu"})
    assert not placement.problems
    assert actor_options(specs["Trainer"], []) == {"num_cpus": 4, "num_gpus": 0}


@pytest.mark.parametrize(("cpus", "target_threads", "trainer_threads"), [(None, 8, 8), (4, 4, 4)])
def test_a_trainer_takes_threads_from_a_target_only_if_it_reserves_cores(
    cpus, target_threads, trainer_threads
):
    nodes = [Node("a", "a", CPU, gpus=0, cpus=8)]
    specs = deployment_specs(
        parse_config(LEARNING | {"hardware": "cpu", "learning.trainer.cpus": cpus}), nodes
    )
    assert [cpu_threads(spec, specs, nodes) for spec in specs[:2]] == [target_threads, trainer_threads]


def test_a_printed_config_keeps_the_live_keys_out_of_its_arguments():
    config = parse_config(LEARNING | {"learning.keep": 9, "learning.trainer.gpus": 0.5})
    entry = printed_entry({"name": "llm"}, config)
    assert entry["args"]["learning"] == {"directory": "d", "trainer": {"gpus": 0.5}}
    assert {override["user_config"]["learning"]["keep"] for override in entry["deployments"]} == {9}


def test_a_sweep_measures_a_config_without_its_learning():
    assert PLAIN.for_one_replica(parse_config(LEARNING)).learning is None
