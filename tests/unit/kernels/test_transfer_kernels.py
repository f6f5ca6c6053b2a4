"""The Triton transfer kernels: on a GPU where there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from foredraft.kernels.gpu import transfer, verify

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


def hidden_states(count, width, dtype):
    torch.manual_seed(0)
    sizes = 10.0 ** torch.randint(-3, 3, (count, 9, width + 8))  # subnormal codes too
    values = (torch.randn(count, 9, width + 8) * sizes).to(dtype)[..., :width]
    values[:, 2] = 0
    return list(values)


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("count", "width"), [(1, 64), (3, 1500)])
def test_the_kernels_match_their_references(count, width, dtype, eight_bit):
    sources, rows = hidden_states(count, width, dtype), torch.tensor([7, 0, 2, 7], dtype=torch.int32)
    packed = transfer.pack_triton([source.to(DEVICE) for source in sources], rows.to(DEVICE), eight_bit)
    assert torch.equal(packed.cpu(), transfer.pack_reference(sources, rows, eight_bit))

    layout = (count, width, dtype, eight_bit)
    unpacked, original = transfer.unpack_triton(packed, *layout).cpu(), torch.stack(sources)[:, rows]
    torch.testing.assert_close(unpacked, transfer.unpack_reference(packed.cpu(), *layout))
    # E4M3 keeps three bits of mantissa, down to a floor set by the row's largest value.
    allowed = (
        original.float().abs() * 0.07 + original.float().abs().amax(-1, keepdim=True) * 3e-6
        if eight_bit
        else 0
    )
    assert ((unpacked.float() - original.float()).abs() <= allowed).all()


def test_every_code_and_every_tie_converts_as_ocp_e4m3_does():
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F] + [0, 0], dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn).float()  # the largest is 448, so the scale is 1
    assert values[0x38] == 1  # gfx942's own format would read this byte as 0.5
    ties = torch.cat([(values[:126] + values[1:127]) / 2, values[126:].new_full((130,), 448)])
    rows = torch.arange(2, dtype=torch.int32, device=DEVICE)
    packed = transfer.pack_triton([torch.stack([values, ties]).to(DEVICE)], rows, True)
    assert torch.equal(packed[0, :256].cpu(), codes)
    assert packed[1, :126].tolist() == [code + code % 2 for code in range(126)]
    assert torch.equal(transfer.unpack_triton(packed, 1, 256, torch.float32, True)[0, 0].cpu(), values)


@pytest.mark.parametrize("match", [verify.match_reference, verify.match_on_device])
def test_drafts_are_accepted_while_they_equal_what_was_drawn(match):
    # All accepted; the second wrong; an empty slot; no drafts; a shorter proposal, accepted.
    inputs = torch.tensor([9, 1, 2, 3, 9, 1, 7, 3, 9, 1, -1, -1, 9, 9, 1], dtype=torch.int32)
    drawn = torch.tensor([1, 2, 3, 4, 1, 2, 3, 4, 1, 2, 3, 4, 9, 1, 2])
    given = (drawn, inputs, torch.tensor([0, 4, 8, 12, 13, 15], dtype=torch.int32))
    tokens, counts = match(
        *(each.to("cpu" if match is verify.match_reference else DEVICE) for each in given), 3
    )
    committed = [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]
    assert committed == [[1, 2, 3, 4], [1, 2], [1, 2], [9], [1, 2]]


@pytest.mark.engine
def test_the_kernels_compile_without_spills_for_gfx942_gfx950_and_sm_90(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels"], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    assert sorted(arch for arch, *_ in lines) == ["90"] * 5 + ["gfx942"] * 5 + ["gfx950"] * 5
    assert {spills for *_, spills in lines} == {"spills=0"}, result.stdout


@pytest.mark.engine
def test_the_kernels_pass_on_a_real_gpu():
    env = {
        name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES") or value
    }
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe], env=env).returncode:
        pytest.skip("there is no GPU")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "-m", "not engine", __file__]
    result = subprocess.run(command, env=env | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
