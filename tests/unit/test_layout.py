"""The rules of docs/architecture.md that neither ruff nor import-linter can hold."""

import ast
import re
from collections import Counter

from tests.support.source import ROOT, SOURCE_FOLDERS, syntax_trees

TREES = syntax_trees(*SOURCE_FOLDERS)


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_two_public_classes_share_a_name():
    names = Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_only_four_modules_reach_rays_private_interfaces():
    private_import = re.compile(r"ray\.(.*\.)?(_|experimental)")
    private_attribute = re.compile(r"\b(ray|serve)\._[a-z]|\._controller\b.*remote|\._record\(")
    reaching = {
        str(path)
        for path, tree in TREES.items()
        if any(map(private_import.match, imported_names(tree)))
        or private_attribute.search((ROOT / path).read_text())
    }
    assert reaching == {
        "deployments/ray_internals.py",
        "deployments/changing/versions.py",
        "deployments/gateway_router.py",
        "api/transports/ray_client.py",
    }
