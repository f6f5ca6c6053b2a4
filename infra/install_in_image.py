"""Install Foredraft's dependencies into an image's Python, and change none of the image's own packages.

The image's builds of torch, triton and vLLM exist on no index, and its other packages were chosen for them.
Each package that is added gets its version from constraints.txt, unless that version cannot be installed
beside the image's. It needs only pip and `packaging`, which vLLM brings.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

Versions = dict[str, Version]  # by the package's canonical name


def installed_versions() -> Versions:
    """Return what this Python has. A system package whose version pip cannot read is left out."""
    versions: Versions = {}
    for distribution in metadata.distributions():
        try:
            version = Version(distribution.version)
        except InvalidVersion:
            continue
        versions.setdefault(canonicalize_name(distribution.name), version)  # the first on the path is in use
    return versions


def unmet_requirements(requirements: Sequence[Requirement], held: Versions) -> list[str]:
    """Return the requirements that pip must see, or exit if the image has a version that one rules out.

    pip never sees one that the image meets, such as vLLM, and so does not question what that depends on.
    """
    unmet = []
    for requirement in requirements:
        version = held.get(canonicalize_name(requirement.name))
        if version is not None and not requirement.specifier.contains(version, prereleases=True):
            sys.exit(
                f"Foredraft needs {requirement}, and the image has {version}. Use another image, "
                f"or let that package go with --build-arg REPLACE={requirement.name}."
            )
        if version is None or requirement.extras:
            unmet.append(str(requirement))
    return unmet


def read_pins(path: Path, held: Versions) -> list[str]:
    """Return the lines of a constraints file, but for those of the image's own packages."""
    pins = []
    for line in path.read_text(encoding="utf-8").splitlines():
        pin = line.partition("#")[0].strip()
        if pin and canonicalize_name(Requirement(pin).name) not in held:
            pins.append(pin)
    return pins


def pip_install(arguments: Sequence[str], constraints: Sequence[str], *, trial: bool = False) -> bool:
    """Run `pip install` under these constraints, and return whether it worked. A trial changes nothing."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as file:
        print(*constraints, sep="\n", file=file, flush=True)
        command = [sys.executable, "-m", "pip", "install", "--constraint", file.name, *arguments]
        if trial:
            command.append("--dry-run")
        return subprocess.run(command, capture_output=trial, check=False).returncode == 0


def pins_that_fit(pins: list[str], requirements: list[str], settled: list[str]) -> list[str]:
    """Return those of the pins that can hold beside the settled constraints, halving to find the others."""
    if not pins or pip_install(requirements, settled + pins, trial=True):
        return pins
    if len(pins) == 1:
        print(f"Not using {pins[0]}, which cannot be installed beside the image's packages.", flush=True)
        return []
    middle = len(pins) // 2
    first = pins_that_fit(pins[:middle], requirements, settled)
    return first + pins_that_fit(pins[middle:], requirements, settled + first)


def install_dependencies(project: Path, also: Sequence[str], replace: Sequence[str]) -> None:
    """Install what the project depends on, and `also` these. Only those in `replace` may change."""
    held = installed_versions()
    for name in replace:
        held.pop(canonicalize_name(name), None)
    holds = [f"{name}=={version}" for name, version in held.items()]

    description = tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))
    wanted = [Requirement(text) for text in [*description["project"]["dependencies"], *also]]
    requirements = unmet_requirements(wanted, held)
    if not requirements:
        return

    pins = read_pins(project / "constraints.txt", held)
    # If even this fails, no pin is to blame, and the install below shows what pip has to say.
    if pip_install(requirements, holds, trial=True):
        pins = pins_that_fit(pins, requirements, holds)
    if not pip_install(requirements, holds + pins):
        sys.exit("If a package of the image is in the way, let it go with --build-arg REPLACE=NAME.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="The folder of pyproject.toml and constraints.txt.")
    parser.add_argument("--also", nargs="*", default=[], help="More packages to install.")
    parser.add_argument("--replace", nargs="*", default=[], help="The image's packages that may change.")
    options = parser.parse_args()
    install_dependencies(options.project, options.also, options.replace)


if __name__ == "__main__":
    main()
