"""Find the packages that only training imports, which training.txt lists.

They lie in a folder of their own, so that serving's packages are the same with learning and without. By its
metadata `speculators` would replace transformers with an older one, on which vLLM loses features. It trains
on ours all the same. And once pyarrow and pandas can be imported, every process of Ray Serve imports them,
at 65 MB each.
"""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

from foredraft.cluster.errors import DeployError

FOLDER = Path(sys.prefix, "foredraft-training")


def require_training_packages() -> None:
    """Raise `DeployError` unless the packages are installed. This imports nothing."""
    if PathFinder.find_spec("speculators", [str(FOLDER), *sys.path]) is None:
        raise DeployError(
            "learning: training's packages are not installed; in Foredraft's checkout, run `make install`, "
            f"or `pip install --no-deps --target {FOLDER} -r training.txt`"
        )


def use_training_packages() -> None:
    """Let this process import them. Any package that serving has too stays serving's."""
    require_training_packages()
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
