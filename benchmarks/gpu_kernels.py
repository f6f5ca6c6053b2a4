"""Time the Triton kernels on a GPU, beside the PyTorch operations that they replace.

It needs only PyTorch and Triton. Each call is captured in a graph and replayed, so a figure is the device's
time without the host's cost of launching. The sizes are those of an 8B target with an EAGLE-3 drafter.
"""

import json
from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from foredraft.kernels.gpu import lookup, merge, tally, transfer, verify

SOURCES = 3
WIDTH = 4096
DTYPE = torch.bfloat16
PROPOSAL_LENGTH = 7
LONGEST_LOOKUP = 15
VOCABULARY = 151_936


def microseconds(call) -> float:
    return round(1e3 * do_bench_cudagraph(call, return_mode="median"), 2)


def time_transfer(rows: int, eight_bit: bool) -> dict[str, float]:
    sources = [torch.randn(rows, WIDTH, dtype=DTYPE, device="cuda") for _ in range(SOURCES)]
    kept = torch.arange(rows, dtype=torch.int32, device="cuda")
    packed = transfer.pack_triton(sources, kept, eight_bit)
    assert torch.equal(packed, transfer.pack_reference(sources, kept, eight_bit))
    layout = (SOURCES, WIDTH, DTYPE, eight_bit)

    def unpack_in_pytorch() -> torch.Tensor:
        return transfer.unpack_reference(packed, *layout).contiguous()

    return {
        "rows": rows,
        "eight_bit": eight_bit,
        "pack_us": microseconds(partial(transfer.pack_triton, sources, kept, eight_bit)),
        "pack_pytorch_us": microseconds(partial(transfer.pack_reference, sources, kept, eight_bit)),
        "unpack_us": microseconds(partial(transfer.unpack_triton, packed, *layout)),
        "unpack_pytorch_us": microseconds(unpack_in_pytorch),
    }


def time_verifier(requests: int) -> dict[str, float]:
    """Its reference runs on the host, so that only checks the result."""
    rows = requests * (PROPOSAL_LENGTH + 1)
    drawn = torch.randint(2, (rows,))
    inputs = torch.randint(2, (rows,), dtype=torch.int32)
    starts = torch.arange(0, rows + 1, PROPOSAL_LENGTH + 1, dtype=torch.int32)
    _, expected_counts = verify.match_reference(drawn, inputs, starts, PROPOSAL_LENGTH)
    match = partial(verify.match_on_device, drawn.cuda(), inputs.cuda(), starts.cuda(), PROPOSAL_LENGTH)
    _, counts = match()
    assert torch.equal(counts.cpu(), expected_counts)
    return {"requests": requests, "match_us": microseconds(match)}


def time_lookup(requests: int, context: int) -> dict[str, float]:
    """The references run on the host, and the kernels' tests compare with them."""
    tokens = torch.randint(VOCABULARY, (requests, context), dtype=torch.int32, device="cuda")
    tokens[:, -40:] = tokens[:, 10:50]
    ones = torch.ones(requests, dtype=torch.int32, device="cuda")
    contexts = lookup.Contexts(
        tokens, context * ones, ones, torch.arange(requests, device="cuda"), ones, context
    )
    counts = tally.Tally.empty(requests, LONGEST_LOOKUP, torch.device("cuda"))
    matches = lookup.find_matches(contexts)
    offer = merge.Offer(tokens[:, :PROPOSAL_LENGTH].long(), PROPOSAL_LENGTH)
    rules = merge.Rules(LONGEST_LOOKUP, VOCABULARY)
    return {
        "requests": requests,
        "context": context,
        "find_us": microseconds(partial(lookup.find_matches, contexts)),
        "merge_us": microseconds(partial(merge.merge, counts, contexts, matches, offer, rules)),
        "grade_us": microseconds(partial(tally.grade, counts, contexts)),
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU.")
    results = {
        "gpu": torch.cuda.get_device_name(),
        "transfer": [
            time_transfer(rows, eight_bit) for eight_bit in (False, True) for rows in (8, 512, 8192)
        ],
        "verifier": [time_verifier(requests) for requests in (1, 64, 1024)],
        "lookup": [time_lookup(requests, context) for requests in (1, 256) for context in (1024, 32_768)],
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
