"""Programs that were written against an earlier release still import and call what they did."""

import ast
import inspect
import pickle
import subprocess
import sys
import textwrap
from importlib import import_module

import pytest

from foredraft.moves import MOVES
from tests.support.public_names import attributes, parameters
from tests.support.released import RELEASED

GIB = 1 << 30
LISTS = sorted(RELEASED.glob("*/names.txt"))
LINES = [line for path in LISTS for line in path.read_text().splitlines()]
MODULES = sorted({line.partition(":")[0] for line in LINES})


def instances_have(owner, attribute):
    if hasattr(owner, attribute):
        return True
    ours = [kind for kind in owner.__mro__ if kind.__module__.startswith("foredraft")]
    definitions = [ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0] for kind in ours]
    return any(attribute in attributes(definition) for definition in definitions)


def takes_the_same_calls(old, new):
    """Positional parameters keep their places, every one its name and default, and new ones are optional."""
    names = [word.rstrip("=") for word in new]
    positional = old[: old.index("*")] if "*" in old else old
    if names[: len(positional)] != [word.rstrip("=") for word in positional]:
        return False
    if "*" in new[: len(positional)]:
        return False
    kept = all(word in new or f"{word}=" in new for word in old)
    return kept and all(word.endswith(("=", "*")) or word in old for word in new)


def fault_in(line):
    place, _, listed = line.partition("(")
    module, _, path = place.partition(":")
    name, _, attribute = path.partition(".")
    if not hasattr(import_module(module), name):
        return "is gone"
    value = getattr(import_module(module), name)
    if attribute:
        if not instances_have(value, attribute):
            return "is gone"
        value = getattr(value, attribute, None)
    if listed and not isinstance(value, property):
        old = listed.rstrip(")").replace(",", " ").split()
        new = parameters(value)
        if new is None or not takes_the_same_calls(old, new):
            return f"now takes {new}"
    return None


@pytest.mark.parametrize("module", MODULES)
def test_every_released_name_takes_the_calls_that_it_took(module):
    lines = [line for line in LINES if line.startswith(f"{module}:")]
    assert [f"{line} {fault_in(line)}" for line in lines if fault_in(line)] == []


def test_every_row_of_the_table_leads_somewhere():
    for new_place in MOVES.values():
        module, _, path = new_place.partition(":")
        value = import_module(f"foredraft.{module}")
        name, _, attribute = path.partition(".")
        assert not name or name in vars(value), new_place
        assert not attribute or instances_have(getattr(value, name), attribute), new_place


def test_an_old_name_is_the_new_object_and_warns_the_line_that_used_it():
    from foredraft.cluster.policies.pairing import assign_drafters

    with pytest.warns(DeprecationWarning, match="use foredraft.cluster.policies.pairing.assign_d") as seen:
        from foredraft.cluster.pairing import pair
    assert pair is assign_drafters
    assert {warning.filename for warning in seen} == {__file__}


def test_a_renamed_attribute_gives_the_new_ones_value():
    from foredraft.cluster.config.speculation import Speculation

    speculation = Speculation(method="dspark", model="org/drafter", enable_adaptive_verification=True)
    with pytest.warns(DeprecationWarning, match="use Speculation.verifies_adaptively"):
        assert speculation.trims is True


def test_a_star_import_and_a_pickle_find_old_names():
    found = {}
    exec("from foredraft.cluster.scaling import *", found)
    assert found["Memory"]().headroom == 1.2
    assert callable(found["decide"])
    assert pickle.loads(b"cforedraft.cluster.hardware\nHardware\n(Vcpu\ntR.").name == "cpu"


def test_a_star_import_of_a_module_that_became_a_package_brings_no_submodule():
    found = {"queue": "the program's own"}
    exec("from foredraft.telemetry.export import *", found)
    assert found["ExportQueue"].__module__ == "foredraft.telemetry.export.queue"
    assert found["queue"] == "the program's own"


def test_an_old_module_is_an_attribute_of_its_package_and_lists_its_names():
    program = "import foredraft.cluster.config; assert 'Speculation' in dir(foredraft.cluster.speculation)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_name_that_never_was_is_still_an_import_error():
    with pytest.raises(ImportError, match="cannot import name 'nothing'"):
        from foredraft.cluster.routing import nothing  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import_module("foredraft.cluster.nothing")


def test_todays_paths_give_no_warning():
    program = "import foredraft.cli.main, foredraft.cluster.placement.seating; from foredraft import Config"
    strict = "import warnings; warnings.filterwarnings('error', 'foredraft.* is deprecated'); "
    subprocess.run([sys.executable, "-c", strict + program], check=True)


def test_memory_is_calculated_without_what_a_drafters_reserve_needs():
    from foredraft.cluster.memory import ModelSize, cache_budget

    assert cache_budget(100 * GIB, 7 * GIB, 0.5) == 40 * GIB
    assert ModelSize(GIB, 2, 4, 32, 4, 1024).token_bytes(ranks=1) == 256
    without_width = {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
    assert ModelSize.from_config(without_width, GIB).token_bytes(ranks=1) == 256


def test_a_reviews_fields_keep_their_places():
    from foredraft.drafters.review import Review

    review = Review([], {}, ["a problem"], ["some advice"])
    assert (review.problems, review.advice) == (["a problem"], ["some advice"])
