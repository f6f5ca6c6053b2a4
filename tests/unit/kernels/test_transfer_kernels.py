"""The Triton kernels: on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from foredraft.kernels.gpu import transfer, verify

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


def hidden_states(sources, width, dtype):
    """Sources [9, width] that are not contiguous, with a row of zeros and values of many magnitudes."""
    torch.manual_seed(0)
    shape = (sources, 9, width + 8)
    magnitudes = 10.0 ** torch.randint(-3, 3, shape)  # so that some codes are subnormal
    values = (torch.randn(shape) * magnitudes).to(dtype)[..., :width]
    values[:, 2] = 0
    return list(values)


def eight_bit_tolerance(values):
    """E4M3 keeps three bits of mantissa, down to a floor that is set by the row's largest value."""
    magnitudes = values.float().abs()
    return 0.07 * magnitudes + 3e-6 * magnitudes.amax(-1, keepdim=True)


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("count", "width"), [(1, 64), (3, 1500)])
def test_the_kernels_match_their_references(count, width, dtype, eight_bit):
    sources = hidden_states(count, width, dtype)
    rows = torch.tensor([7, 0, 2, 7], dtype=torch.int32)
    packed = transfer.pack_triton([source.to(DEVICE) for source in sources], rows.to(DEVICE), eight_bit)
    assert torch.equal(packed.cpu(), transfer.pack_reference(sources, rows, eight_bit))

    layout = {"sources": count, "width": width, "dtype": dtype, "eight_bit": eight_bit}
    unpacked = transfer.unpack_triton(packed, **layout).cpu()
    torch.testing.assert_close(unpacked, transfer.unpack_reference(packed.cpu(), **layout))

    original = torch.stack(sources)[:, rows]
    tolerance = eight_bit_tolerance(original) if eight_bit else 0
    assert ((unpacked.float() - original.float()).abs() <= tolerance).all()


def test_every_code_and_every_tie_converts_as_ocp_e4m3_does():
    numbers = [code for code in range(256) if code & 0x7F != 0x7F]  # the other two are NaN
    codes = torch.tensor([*numbers, 0, 0], dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn).float()  # the largest is 448, so the scale is 1
    assert values[0x38] == 1  # gfx942's own format would read this byte as 0.5
    midpoints = (values[:126] + values[1:127]) / 2
    ties = torch.cat([midpoints, torch.full((130,), 448.0)])
    even_neighbours = [code + code % 2 for code in range(126)]

    source = torch.stack([values, ties]).to(DEVICE)
    rows = torch.arange(2, dtype=torch.int32, device=DEVICE)
    packed = transfer.pack_triton([source], rows, eight_bit=True)
    assert torch.equal(packed[0, :256].cpu(), codes)
    assert packed[1, :126].tolist() == even_neighbours

    unpacked = transfer.unpack_triton(packed, sources=1, width=256, dtype=torch.float32, eight_bit=True)
    assert torch.equal(unpacked[0, 0].cpu(), values)


@pytest.mark.parametrize(
    ("match", "device"), [(verify.match_reference, "cpu"), (verify.match_on_device, DEVICE)]
)
def test_drafts_are_accepted_while_they_equal_what_was_drawn(match, device):
    # All accepted; the second wrong; an empty slot; no drafts; a shorter proposal, accepted.
    inputs = torch.tensor([9, 1, 2, 3, 9, 1, 7, 3, 9, 1, -1, -1, 9, 9, 1], dtype=torch.int32)
    drawn = torch.tensor([1, 2, 3, 4, 1, 2, 3, 4, 1, 2, 3, 4, 9, 1, 2])
    starts = torch.tensor([0, 4, 8, 12, 13, 15], dtype=torch.int32)
    tokens, counts = match(drawn.to(device), inputs.to(device), starts.to(device), slots=3)
    committed = [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]
    assert committed == [[1, 2, 3, 4], [1, 2], [1, 2], [9], [1, 2]]


@pytest.mark.engine
def test_the_kernels_compile_without_spills_for_gfx942_gfx950_and_sm_90(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    assert Counter(architecture for architecture, *_ in lines) == {"gfx942": 9, "gfx950": 9, "90": 9}
    assert {spills for *_, spills in lines} == {"spills=0"}, result.stdout


def environment_that_shows_gpus():
    """This process's environment, without the empty lists of devices that the CPU platform sets."""
    env = dict(os.environ)
    for name, value in os.environ.items():
        if name.endswith("_VISIBLE_DEVICES") and not value:
            del env[name]
    return env


@pytest.mark.engine
def test_the_kernels_pass_on_a_real_gpu():
    env = environment_that_shows_gpus()
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe], env=env).returncode != 0:
        pytest.skip("there is no GPU")
    files = Path(__file__).parent.glob("test_*_kernels.py")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "-m", "not engine", *files]
    result = subprocess.run(command, env=env | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
