"""Compile the Triton kernels for each GPU, which needs none, and print their registers and spills."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from foredraft.kernels.gpu import lookup, merge, tally, transfer, verify

TARGETS = [GPUTarget("hip", "gfx942", 64), GPUTarget("hip", "gfx950", 64), GPUTarget("cuda", 90, 32)]

# The hidden states that DFlash reads from Qwen3-8B.
SOURCES = 5
WIDTH = 4096
CONTEXT = 40_960  # and its longest
DEFAULT_WARPS = 4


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


def pointers(kernel, **other_types):
    """The types of a kernel's arguments that are not constants: int32 tensors, but for `other_types`."""
    return {each.name: other_types.get(each.name, "*i32") for each in kernel.params if not each.is_constexpr}


def find_source():
    constants = {"CONTEXT": CONTEXT, "LONGEST_MATCH": lookup.LONGEST_MATCH}
    constants |= {"END_BITS": lookup.END_BITS, "BLOCK": lookup.BLOCK}
    return specialised(lookup.find_kernel, pointers(lookup.find_kernel, slots="*i64"), constants)


def grade_source():
    constants = {"CONTEXT": CONTEXT, "WIDTH": 23, "BINS": tally.BINS, "BLOCK": 32}
    return specialised(tally.grade_kernel, pointers(tally.grade_kernel, slots="*i64"), constants)


def merge_source(has_confidences):
    types = dict.fromkeys(("slots", "all_drafts", "out_tokens"), "*i64")
    types |= dict.fromkeys(("all_confidences", "out_chances", "out_prospects"), "*fp32")
    types |= dict.fromkeys(("drafts_stride", "confidences_stride", "draft_length", "width"), "i32")
    constants = {"VOCABULARY": 151_936, "MAY_COPY": True, "CONTEXT": CONTEXT, "WIDTH": 23, "BLOCK": 32}
    if not has_confidences:
        constants["all_confidences"] = None
    return specialised(
        merge.merge_kernel, pointers(merge.merge_kernel, head_start="fp32", **types), constants
    )


def variants():
    """Each kernel in each of its forms, with a label and the warps that it is launched with."""
    for eight_bit in (False, True):
        yield f"pack eight_bit={eight_bit}", pack_source(eight_bit), transfer.WARPS
    for eight_bit in (False, True):
        yield f"unpack eight_bit={eight_bit}", unpack_source(eight_bit), transfer.WARPS
    yield "match", match_source(), DEFAULT_WARPS
    yield "find", find_source(), DEFAULT_WARPS
    yield "grade", grade_source(), 1
    for has_confidences in (False, True):
        yield f"merge has_confidences={has_confidences}", merge_source(has_confidences), 1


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
        for label, source, warps in variants():
            kernel = triton.compile(source, target, {"num_warps": warps})
            registers, spills = usage(kernel)
            print(f"{target.arch} {label} registers={registers} spills={spills}")


if __name__ == "__main__":
    main()
