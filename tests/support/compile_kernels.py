"""Compile the Triton kernels for each GPU, which needs none, and print their registers and spills."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from foredraft.kernels.gpu import transfer, verify

TARGETS = [GPUTarget("hip", "gfx942", 64), GPUTarget("hip", "gfx950", 64), GPUTarget("cuda", 90, 32)]

# The hidden states that DFlash reads from Qwen3-8B.
SOURCES = 5
WIDTH = 4096


def specialised(kernel, types, constants, aligned=()):
    """A kernel as Triton specialises it for a real launch.

    `aligned` has the places of the arguments that are multiples of 16: (index,), or (index, part) in a tuple.
    """
    signature = types | dict.fromkeys(constants, "constexpr")
    attributes = {place: [["tt.divisibility", 16]] for place in aligned}
    return ASTSource(kernel, signature, constants, attributes)


def pack_source(eight_bit):
    types = {"sources": ("*bf16",) * SOURCES, "strides": ("i32",) * SOURCES, "rows": "*i32", "packed": "*u8"}
    constants = {"WIDTH": WIDTH, "EIGHT_BIT": eight_bit, "BLOCK": transfer.BLOCK}
    sources = [(0, part) for part in range(SOURCES)]
    strides = [(1, part) for part in range(SOURCES)]
    return specialised(transfer.pack_kernel, types, constants, aligned=[*sources, *strides, (2,), (3,)])


def unpack_source(eight_bit):
    types = {"packed": "*u8", "out": "*bf16"}
    constants = {"SOURCES": SOURCES, "WIDTH": WIDTH, "EIGHT_BIT": eight_bit, "BLOCK": transfer.BLOCK}
    return specialised(transfer.unpack_kernel, types, constants, aligned=[(0,), (1,)])


def match_source():
    types = {"drawn": "*i64", "inputs": "*i32", "starts": "*i32", "tokens": "*i64", "counts": "*i32"}
    return specialised(verify.match_kernel, types, {"SLOTS": 15, "BLOCK": 16})


def variants():
    """Each kernel in each of its forms, with a label."""
    for eight_bit in (False, True):
        yield f"pack eight_bit={eight_bit}", pack_source(eight_bit)
    for eight_bit in (False, True):
        yield f"unpack eight_bit={eight_bit}", unpack_source(eight_bit)
    yield "match eight_bit=False", match_source()


def amd_usage(assembly):
    registers = re.search(r"\.vgpr_count:\s+(\d+)", assembly).group(1)
    spills = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size):\s+(\d+)", assembly)
    return registers, spills


def nvidia_usage(cubin):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers = re.search(r"REG:(\d+)", report).group(1)
    spills = re.findall(r"(?:STACK|LOCAL):(\d+)", report)
    return registers, spills


def usage(kernel):
    """A compiled kernel's number of registers, and the sum of its measures of spilling."""
    if "amdgcn" in kernel.asm:
        registers, spills = amd_usage(kernel.asm["amdgcn"])
    else:
        registers, spills = nvidia_usage(kernel.asm["cubin"])
    assert len(spills) >= 2, "the compiler's report has changed its form"
    return registers, sum(map(int, spills))


def main():
    for target in TARGETS:
        for label, source in variants():
            kernel = triton.compile(source, target, {"num_warps": transfer.WARPS})
            registers, spills = usage(kernel)
            print(f"{target.arch} {label} registers={registers} spills={spills}")


if __name__ == "__main__":
    main()
