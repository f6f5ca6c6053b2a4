"""infra/install_in_image.py, with the real pip, on a stand-in image and an index of empty packages."""

import os
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.source import ROOT

pytestmark = pytest.mark.engine  # too slow for the quick tests: each starts pip several times

# As in a real image, vLLM asks for another torch than the one beside it.
IMAGE = {"vllm-1+rocm": ["torch==2"], "torch-1+rocm": [], "Tele_Sdk-1": []}
INDEX = {
    "vllm-1": ["torch==2"],
    "torch-2": [],
    "tele_sdk-2": [],
    "exporter-1": ["tele-sdk==1"],
    "exporter-2": ["tele-sdk==2"],
    "plots-1": ["tele-sdk"],
    "plots-2": ["tele-sdk"],
}
CONSTRAINTS = "exporter==2\nplots==1  # not the newest\ntele-sdk==2\ntorch==2\nvllm==1\n"


def metadata_files(package, needs):
    name, version = package.split("-")
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {need}" for need in needs]
    return {
        f"{package}.dist-info/METADATA": "\n".join(lines),
        f"{package}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{package}.dist-info/RECORD": f"{package}.dist-info/METADATA,,",
    }


@pytest.fixture
def install(tmp_path):
    """Run the script for a project with these dependencies. Returns its outcome and the image's packages."""
    image = tmp_path / "image"
    venv.create(image, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": image}))
    # Neither is imported here: once pip has been, this process can no longer import setuptools, or so vLLM.
    for name in ("pip", "packaging"):
        (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    for package, needs in IMAGE.items():
        (site / f"{package}.dist-info").mkdir()
        for name, text in metadata_files(package, needs).items():
            (site / name).write_text(text)
    for package, needs in INDEX.items():
        with zipfile.ZipFile(tmp_path / f"{package}-py3-none-any.whl", "w") as wheel:
            for name, text in metadata_files(package, needs).items():
                wheel.writestr(name, text)
    (tmp_path / "constraints.txt").write_text(CONSTRAINTS)

    def run(dependencies, *options):
        (tmp_path / "pyproject.toml").write_text(f"[project]\ndependencies = {dependencies}")
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
        command = [image / "bin/python", ROOT / "infra/install_in_image.py", tmp_path, *options]
        outcome = subprocess.run(command, env=offline, capture_output=True, text=True)
        return outcome, {path.parent.stem for path in site.glob("*.dist-info/METADATA")}

    return run


def test_the_image_keeps_its_packages_and_new_ones_are_pinned_where_that_fits(install):
    outcome, packages = install(["vllm==1", "exporter"], "--also", "plots")
    assert outcome.returncode == 0, outcome.stderr
    assert packages == {*IMAGE, "plots-1", "exporter-1"}
    assert "Not using exporter==2," in outcome.stdout


def test_a_package_of_the_image_is_replaced_only_on_request(install):
    outcome, packages = install(["tele-sdk>=2"])
    assert outcome.returncode == 1
    assert "the image has 1. Use another image, or let that package go with" in outcome.stderr
    assert packages == set(IMAGE)

    outcome, packages = install(["tele-sdk>=2"], "--replace", "tele-sdk")
    assert packages == {"vllm-1+rocm", "torch-1+rocm", "tele_sdk-2"}
