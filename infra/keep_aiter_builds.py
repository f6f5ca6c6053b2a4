"""Prepare a folder on the node for the kernels that AITER builds at first use. A pod runs this as it starts.

AITER builds them inside its own package, where they are lost with the pod, unless `AITER_JIT_DIR` names
another folder. That variable alone would do harm, for three reasons that this script deals with:

- AITER then looks nowhere else, and would build again what the image came with.
- It finds a module by its name alone, and would load one that another image had built.
- It locks a build with a file in `build/`. One that a killed pod had left could hold up every later pod.

These facts are from AITER's `aiter/jit/core.py`.
"""

import argparse
import hashlib
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_SCRATCH = Path("/var/tmp")  # every container has its own
_DIGITS = 16


def image_files() -> list[Path]:
    """Return the files of AITER's `jit` package, without importing it, which takes a GPU."""
    spec = find_spec("aiter")
    if spec is None or spec.origin is None:
        return []
    package = Path(spec.origin).parent
    return sorted(path for path in package.glob("jit/*") if path.is_file())


def build_name(files: list[Path]) -> str:
    """Return a name that differs from one build of AITER to the next."""
    stamps = [(str(path), path.stat().st_size, int(path.stat().st_mtime)) for path in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:_DIGITS]


def prepare(kept: Path, jit_dir: Path) -> None:
    """Make `jit_dir` a link to this image's folder in `kept`, and link the image's own modules into that."""
    files = image_files()
    folder = kept / build_name(files)
    folder.mkdir(parents=True, exist_ok=True)
    links = {folder / path.name: path for path in files if path.suffix == ".so"}
    links[folder / "build"] = _SCRATCH
    links[jit_dir] = folder
    for link, destination in links.items():
        with suppress(FileExistsError):  # an earlier pod has made it, or has built that module again
            link.symlink_to(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kept", type=Path, help="A folder that outlives the pod.")
    parser.add_argument(
        "jit_dir", type=Path, help="The value of AITER_JIT_DIR, in a volume of the pod's own."
    )
    options = parser.parse_args()
    prepare(options.kept.absolute(), options.jit_dir)


if __name__ == "__main__":
    main()
