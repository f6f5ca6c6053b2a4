"""Entry points and vLLM's class options name our code in strings, which no linter follows."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from foredraft.drafters.methods import METHODS
from foredraft.engine.plugins import PLATFORM_VARIABLE, cpu_environment
from tests.support.source import ROOT, SOURCE_FOLDERS, syntax_trees

OUR_PATH = re.compile(rf"(foredraft\.({'|'.join(SOURCE_FOLDERS)})|tests|benchmarks)\.[\w.:]*\w")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

# A described GPU takes over vLLM's platform as it is imported, so each needs a process of its own.
PLATFORM_OF = {"foredraft.engine.preview.rocm": "mi300x", "foredraft.engine.preview.cuda": "cuda"}
RESOLVE = """
import json, pkgutil, sys, warnings
warnings.filterwarnings("error", "foredraft.* is deprecated")
import vllm.config
for path in json.loads(sys.argv[1]):
    pkgutil.resolve_name(path)
"""


def paths_in_strings():
    """Whole strings only. A class that is named by an f-string is in `paths_of_remote_methods`."""
    found = set()
    for tree in syntax_trees(*SOURCE_FOLDERS, "benchmarks", "tests/engines").values():
        for node in ast.walk(tree):
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if is_text and OUR_PATH.fullmatch(node.value):
                found.add(node.value)
    return found


def paths_of_remote_methods():
    remote = [name for name, method in METHODS.items() if method.why_colocated is None]
    return {f"foredraft.engine.speculator_configs.{name}" for name in remote}


def entry_points():
    groups = [PROJECT["project"]["scripts"], *PROJECT["project"]["entry-points"].values()]
    return {path for group in groups for path in group.values()}


@pytest.mark.engine
@pytest.mark.parametrize("platform", ["cpu", "mi300x", "cuda"])
def test_every_path_in_a_string_leads_to_our_code(platform):
    paths = paths_in_strings() | paths_of_remote_methods() | entry_points()
    ours = sorted(path for path in paths if PLATFORM_OF.get(path.rpartition(".")[0], "cpu") == platform)
    assert ours
    environment = os.environ | cpu_environment(threads=1) | {PLATFORM_VARIABLE: platform}
    command = [sys.executable, "-c", RESOLVE, json.dumps(ours)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def test_the_entry_points_are_the_released_ones():
    assert entry_points() == {
        "foredraft.cli.main:app",
        "foredraft.engine.plugins:cpu_platform",
        "foredraft.engine.plugins:register",
    }


def test_every_package_is_in_the_wheel():
    folders = {path.parent for path in syntax_trees(*SOURCE_FOLDERS)}
    packages = {
        ".".join(("foredraft", *folder.parts)).replace("foredraft.api", "foredraft") for folder in folders
    }
    assert packages <= set(PROJECT["tool"]["setuptools"]["packages"])


def test_every_file_that_the_docs_and_the_source_name_exists():
    named = re.compile(rf"`((?:{'|'.join(SOURCE_FOLDERS)}|tests|benchmarks|docs|infra)/[\w./-]*)`")
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    pages += [ROOT / path for path in syntax_trees(*SOURCE_FOLDERS)]
    mentions = [(page.name, path) for page in pages for path in named.findall(page.read_text())]
    assert mentions
    assert [(page, path) for page, path in mentions if not (ROOT / path).exists()] == []
