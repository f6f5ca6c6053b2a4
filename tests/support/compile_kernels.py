"""Compile the Triton kernels for each GPU, which needs none, and print their registers and spills."""

import re
import subprocess
import tempfile
from itertools import product
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from foredraft.kernels.gpu import transfer, verify

TARGETS = [GPUTarget("hip", "gfx942", 64), GPUTarget("hip", "gfx950", 64), GPUTarget("cuda", 90, 32)]
SOURCES, WIDTH = 5, 4096  # DFlash on Qwen3-8B


def source_of(name, eight_bit):
    if name == "match":
        pointers = {"drawn": "*i64", "inputs": "*i32", "starts": "*i32", "tokens": "*i64", "counts": "*i32"}
        constants = {"SLOTS": 15, "BLOCK": 16}
        return ASTSource(verify.match_kernel, pointers | dict.fromkeys(constants, "constexpr"), constants)
    constants = {"WIDTH": WIDTH, "EIGHT_BIT": eight_bit, "BLOCK": transfer.BLOCK}
    if name == "pack":
        signature = {
            "sources": ("*bf16",) * SOURCES,
            "strides": ("i32",) * SOURCES,
            "rows": "*i32",
            "packed": "*u8",
        }
        aligned = [(argument, part) for argument in (0, 1) for part in range(SOURCES)] + [(2,), (3,)]
    else:
        signature, constants, aligned = (
            {"packed": "*u8", "out": "*bf16"},
            {"SOURCES": SOURCES} | constants,
            [(0,), (1,)],
        )
    attributes = {
        place: [["tt.divisibility", 16]] for place in aligned
    }  # as Triton specialises a real launch
    return ASTSource(
        getattr(transfer, f"{name}_kernel"),
        signature | dict.fromkeys(constants, "constexpr"),
        constants,
        attributes,
    )


def usage(kernel):
    if assembly := kernel.asm.get("amdgcn"):
        spills = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size):\s+(\d+)", assembly)
        registers = re.search(r"\.vgpr_count:\s+(\d+)", assembly)[1]
    else:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            report = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True
            )
        spills, registers = re.findall(r"(?:STACK|LOCAL):(\d+)", report), re.search(r"REG:(\d+)", report)[1]
    assert len(spills) >= 2
    return registers, sum(map(int, spills))


if __name__ == "__main__":
    for target, (name, eight_bit) in product(
        TARGETS, [*product(("pack", "unpack"), (False, True)), ("match", False)]
    ):
        registers, spills = usage(
            triton.compile(source_of(name, eight_bit), target, {"num_warps": transfer.WARPS})
        )
        print(target.arch, name, f"eight_bit={eight_bit} registers={registers} spills={spills}")
