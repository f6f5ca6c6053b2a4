"""The project's own files, for tests that read them as text."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = ("api", "cli", "cluster", "deployments", "drafters", "engine", "kernels", "telemetry")


def syntax_trees(*folders):
    """Each Python file below these folders, by its path from the root."""
    paths = sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in paths}
