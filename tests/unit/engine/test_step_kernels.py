"""Each stand-in for one of vLLM's Triton kernels, against the original in Triton's interpreter."""

import copy
import importlib
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from foredraft.engine.plugins import cpu_environment

pytestmark = pytest.mark.engine

RUNNER = "vllm.v1.worker.gpu."
SLOTS, VOCAB, CPU = 6, 1500, torch.device("cpu")
checked = set()


@pytest.fixture(scope="module", autouse=True)
def replacements():
    with patch.dict(os.environ, cpu_environment(1)):
        import vllm.v1.worker.cpu.shm  # noqa: F401

        from foredraft.engine.cpu.step import REPLACEMENTS

        yield REPLACEMENTS


@pytest.fixture(autouse=True, params=range(2))
def seed(request):
    torch.manual_seed(request.param)


def vllm_module(name):
    return importlib.import_module(name if name.startswith("vllm.") else RUNNER + name)


def locate(name):
    module, attribute = name.rsplit(".", 1)
    module = vllm_module(module)
    checked.add(qualified := f"{module.__name__}.{attribute}")
    return module, attribute, qualified


@pytest.fixture
def compare(replacements):
    """Call a function and its stand-in on copies of the arguments; results and side effects must agree."""

    def run(name, *arguments, view=lambda result: result, **options):
        module, attribute, qualified = locate(name)
        theirs, ours = copy.deepcopy(arguments), copy.deepcopy(arguments)
        expected = view(getattr(module, attribute)(*theirs, **options))
        result = view(replacements[qualified](*ours, **options))
        torch.testing.assert_close((result, ours), (expected, theirs), rtol=1e-5, atol=1e-5)
        return result

    return run


@pytest.fixture
def compare_runs(replacements):
    """Run a scenario through vLLM's own classes, with and without the named kernels swapped."""

    @contextmanager
    def swapped(names):
        with pytest.MonkeyPatch.context() as patcher:
            for module, attribute, qualified in map(locate, names):
                patcher.setattr(module, attribute, replacements[qualified])
            yield

    def run(scenario, *names):
        state = torch.get_rng_state()
        expected = scenario()
        torch.set_rng_state(state)
        with swapped(names):
            torch.testing.assert_close(scenario(), expected, rtol=0, atol=0)
        return expected

    return run


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def random_ints(limit, *shape):
    return torch.randint(limit, shape, dtype=torch.int32)


@pytest.fixture
def batch():
    """Four requests: verifying three drafts, decoding plainly, mid-prefill, and ending a prefill."""
    b = SimpleNamespace(
        slots=torch.randperm(SLOTS)[:4], starts=ints(0, 4, 5, 12, 15), logit_starts=ints(0, 4, 5, 6, 7)
    )
    b.computed, b.prefill, b.total = torch.zeros(3, SLOTS, dtype=torch.int32)
    b.computed[b.slots], b.prefill[b.slots], b.total[b.slots] = (
        ints(20, 9, 3, 7),
        ints(10, 5, 30, 10),
        ints(21, 10, 30, 10),
    )
    b.lengths, b.history, b.ids = ints(24, 10, 10, 10), random_ints(VOCAB, SLOTS, 40), random_ints(VOCAB, 20)
    b.positions = torch.tensor([20, 21, 22, 23, 9, *range(3, 10), 7, 8, 9])
    b.last, b.drafts = torch.randint(VOCAB, (SLOTS, 1)), torch.randint(VOCAB, (SLOTS, 3))
    b.logit_slots, b.offsets = b.slots[[0, 0, 0, 0, 1, 2, 3]], ints(0, 1, 2, 3, 0, 0, 0)
    b.logits, b.seeds = 3 * torch.randn(7, VOCAB), torch.randint(-(2**62), 2**62, (SLOTS,))
    return b


def test_building_inputs(compare, batch):
    b = batch
    upcoming = random_ints(9, 2, SLOTS)
    compare(
        "input_batch.prepare_prefill_inputs",
        b.ids,
        upcoming,
        b.slots,
        b.starts,
        b.history,
        b.prefill,
        b.computed,
    )
    compare(
        "input_batch.prepare_pos_seq_lens", b.slots, b.starts, b.computed, b.ids.long(), random_ints(9, SLOTS)
    )
    decode = (b.ids, b.slots, b.last, b.starts, b.lengths, b.prefill, b.drafts, b.logit_starts, 7)
    indices = compare("input_batch.combine_sampled_and_draft_tokens", *decode)
    compare("input_batch.expand_idx_mapping", b.slots, 7, b.logit_starts, 4)
    for prefill in (b.prefill, b.prefill + 15):
        verify = (b.ids, b.positions, indices, b.logit_slots, b.offsets, prefill)
        compare("spec_decode.rejection_sampler.gather_draft_sampled", *verify)


def test_committing_results(compare, batch):
    b = batch
    counts = (ints(3, 1, 1, 1), b.lengths, b.logit_starts, b.slots, b.prefill)
    sampled, rejected = compare("input_batch.get_num_sampled_and_rejected", *counts)
    tokens = torch.randint(3, (4, 4))
    for bins in (None, random_ints(3, SLOTS, VOCAB)):
        compare(
            "input_batch.post_update",
            b.slots,
            b.computed,
            b.last,
            bins,
            tokens,
            sampled,
            rejected,
            b.starts,
            b.history,
            b.total,
        )


@pytest.mark.parametrize("max_model_len", [24, 40])
def test_building_a_draft_models_inputs(compare_runs, batch, max_model_len):
    def scenario():
        buffers = vllm_module("input_batch").InputBuffers(SLOTS, 32, CPU)
        inputs = SimpleNamespace(
            num_reqs=4, num_tokens=15, input_ids=batch.ids, positions=batch.positions, seq_lens=batch.lengths
        )
        inputs.idx_mapping, inputs.query_start_loc, inputs.query_start_loc_np = (
            batch.slots,
            batch.starts,
            batch.starts.numpy(),
        )
        out = [random_ints(9, 32), torch.randint(9, (32,)), torch.randint(9, (SLOTS,))]
        prepare = vllm_module("spec_decode.standalone_ar.speculator").prepare_prefill_inputs
        prepare(buffers, inputs, batch.last, ints(2, 0, 0, 0), *out, SLOTS, max_model_len)
        return [*out, buffers.query_start_loc, buffers.seq_lens]

    compare_runs(scenario, "spec_decode.standalone_ar.speculator._prepare_prefill_inputs_kernel")


@pytest.mark.parametrize(("sizes", "reach"), [([4], [0]), ([4, 8], [6, 0])])
def test_block_tables(compare_runs, batch, sizes, reach):
    def scenario():
        tables = vllm_module("block_table").BlockTables(
            sizes, SLOTS, 32, [12] * len(sizes), CPU, sliding_window_reach=reach
        )
        for count, overwrite in ((5, True), (3, False)):
            for slot in range(SLOTS):
                tables.append_block_ids(slot, torch.randint(1, 99, (len(sizes), count)).tolist(), overwrite)
            tables.apply_staged_writes()
        tables.gather_block_tables(torch.arange(SLOTS), SLOTS)
        gathered = tables.gather_block_tables(batch.slots, 5, num_computed_tokens=batch.computed)
        vector = vllm_module("buffer_utils").StagedWriteTensor(SLOTS, torch.int32, CPU)
        vector.stage_write_elem(4, 7)
        vector.apply_write()
        return [
            *gathered,
            tables.compute_slot_mappings(batch.slots, batch.starts, batch.positions, 20),
            vector.gpu,
        ]

    kernels = ("block_table._gather_block_tables_kernel", "block_table._compute_slot_mappings_kernel")
    compare_runs(scenario, "buffer_utils._apply_write_kernel", *kernels)


def test_sampling_draws_the_same_tokens_from_the_same_seeds(compare, batch):
    temperature, positions = torch.tensor([0, 1, 1, 0.5, 1, 0]), torch.randint(5000, (7,))
    arguments = (batch.logits / 3, batch.logit_slots, temperature, batch.seeds, positions)
    tokens = compare(
        "sample.gumbel.gumbel_sample", *arguments, apply_temperature=False, is_drafting=False, use_fp64=False
    )
    assert not torch.equal(tokens, batch.logits.argmax(-1))
    compare("sample.gumbel.gumbel_sample", *arguments, apply_temperature=True, is_drafting=True)  # falls back


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_verification_commits_the_same_tokens(compare, temperature):
    requests, logits = 24, torch.randn(96, 200)
    inputs = random_ints(200, 96)
    logits[range(95), inputs[1:].long()] += 5 * temperature + 3.5  # so that most drafts are accepted
    inputs[[6, 13]] = -1
    slots, starts = torch.randperm(requests), torch.arange(0, 97, 4, dtype=torch.int32)
    layout = (
        starts,
        torch.randint(9000, (96,)),
        slots,
        slots.repeat_interleave(4),
        ints(0, 1, 2, 3).repeat(requests),
    )
    sampling = (torch.full((requests,), temperature), torch.randint(-(2**62), 2**62, (requests,)), 3, None)

    def committed(result):
        return [row[:count] for row, count in zip(*result, strict=True)]

    rows = compare(
        "spec_decode.rejection_sampler_utils.rejection_sample",
        logits,
        None,
        inputs,
        *layout,
        *sampling,
        view=committed,
    )
    assert len({len(row) for row in rows}) > 2


def test_logit_processing(compare, batch):
    b = batch
    compare("sample.gumbel.apply_temperature", b.logits, b.logit_slots, torch.tensor([0, 1, 0.3, 2, 0.7, 0]))
    compare("sample.min_p.apply_min_p", b.logits, b.logit_slots, torch.tensor([0, 0.1, 0.5, 0.01, 1, 0]))
    penalties = (
        torch.tensor([1, 1.3, 1, 0.8, 1.1, 1]),
        torch.tensor([0, 0, 0.5, 0.2, 1, 0]),
        torch.tensor([0, 0.4, 0, 0, 1, 1]),
    )
    seen = (torch.randint(-(2**31), 2**31, (SLOTS, -(-VOCAB // 32))).int(), random_ints(3, SLOTS, VOCAB))
    compare(
        "sample.penalties.apply_penalties",
        b.logits,
        b.logit_slots,
        random_ints(3, 7),
        b.offsets,
        *penalties,
        *seen,
    )
    compare("sample.logprob.compute_token_logprobs", b.logits, torch.randint(VOCAB, (7, 3)))


def test_top_k_and_top_p(replacements, batch):
    """The original kernel does not run in the interpreter, so this is against vLLM's reference for it."""
    *_, name = locate("vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton")
    reference = vllm_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p_pytorch
    k, p = ints(1, 5, 50, VOCAB, VOCAB, 20, 300), torch.tensor([1, 0.5, 0.9, 0.8, 1, 1, 0.01])
    for limits in ((k, None), (None, p), (k, p)):
        assert torch.equal(
            replacements[name](batch.logits.clone(), *limits), reference(batch.logits.clone(), *limits)
        )


def test_ranks_and_grammar_masks(compare_runs, batch):
    def scenario():
        ranks = vllm_module("sample.logprob").compute_topk_scores(batch.logits, 0, torch.randint(VOCAB, (7,)))
        logits, masks = batch.logits.clone(), torch.randint(-(2**31), 2**31, (8, -(-VOCAB // 32))).int()
        kernel = vllm_module("structured_outputs")._apply_grammar_bitmask_kernel
        places = ints(0, 1, 2, 3, 8, 9, 10, 11)
        kernel[(8, 1)](
            logits, VOCAB, places, batch.logit_starts, masks, masks.stride(0), VOCAB, MASK_STRIDE=4
        )
        return ranks.selected_token_ranks, logits

    compare_runs(scenario, "sample.logprob._ranks_kernel", "structured_outputs._apply_grammar_bitmask_kernel")


def lookup_rounds(speculator_class, rounds, **options):
    """Drafts for fresh sequences over a small alphabet, each of which then finishes."""
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(
            num_speculative_tokens=3, enable_adaptive_verification=False, **options
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=4),
        model_config=SimpleNamespace(max_model_len=32),
    )
    states = vllm_module("states").RequestState(4, 32, 32, 3, 3, CPU)
    states.req_id_to_index = {str(slot): slot for slot in range(4)}
    speculator, drafts = speculator_class(config, CPU, states), []
    for _ in range(rounds):
        states.all_token_ids.gpu[:], states.total_len.gpu[:] = random_ints(3, 4, 32), 1 + random_ints(30, 4)
        inputs = SimpleNamespace(num_reqs=4, idx_mapping=torch.randperm(4))
        unused = [None] * 4
        proposal = speculator.propose(
            inputs, *unused, ints(1, 2, 0, 1), None, torch.full((4, 1), 9), *unused[:3]
        )
        drafts.append(proposal.clone())
        speculator.on_requests_finished(set(states.req_id_to_index))
    return drafts, speculator


def test_ngram_drafts(compare_runs):
    def scenario():
        ngram = vllm_module("spec_decode.ngram.speculator").NgramGPUSpeculator
        return torch.cat(lookup_rounds(ngram, 4, prompt_lookup_min=2, prompt_lookup_max=4)[0])

    drafts = compare_runs(
        scenario, *(f"spec_decode.ngram.speculator._ngram_{k}_kernel" for k in ("scan", "finalize"))
    )
    assert 0 < (drafts == 9).float().mean() < 1


def test_suffix_drafts_and_corpus(compare_runs):
    def scenario():
        suffix = vllm_module("spec_decode.suffix.speculator").SuffixSpeculator
        limits = {
            "max_tree_depth": 6,
            "corpus_tokens": 160,
            "max_cached_requests": 9,
        }  # the corpus wraps around
        drafts, speculator = lookup_rounds(
            suffix, 5, **{f"suffix_decoding_{k}": v for k, v in limits.items()}
        )
        return [*drafts, speculator.corpus, speculator.table, speculator.corpus_head]

    with np.errstate(over="ignore"):
        compare_runs(
            scenario,
            *(
                f"spec_decode.suffix.speculator._suffix_{k}_kernel"
                for k in ("local_scan", "finalize", "ingest")
            ),
        )


def batch_inputs(b):
    return SimpleNamespace(
        num_reqs=4,
        input_ids=b.ids,
        positions=b.positions,
        seq_lens=b.lengths,
        idx_mapping=b.slots,
        query_start_loc=b.starts,
        num_scheduled_tokens=b.starts.diff().numpy(),
    )


@pytest.mark.parametrize("advance", [True, False])
def test_building_a_heads_inputs_step_by_step(compare_runs, batch, advance):
    def scenario():
        module, buffers = vllm_module(name), vllm_module("input_batch").InputBuffers(SLOTS, 32, CPU)
        rows, sources, step = torch.randint(9, (SLOTS,)), torch.randint(9, (SLOTS,)), torch.tensor(2)
        inputs, rejected, seen = batch_inputs(batch), ints(2, 0, 0, 0), []

        def note(*others):
            state = (buffers.input_ids, buffers.positions, buffers.query_start_loc, buffers.seq_lens)
            seen.append(copy.deepcopy([*state, rows, sources, step, *others]))

        upcoming = random_ints(9, 1, SLOTS)
        module.prepare_prefill_inputs(
            rows, step, buffers, inputs, ints(2, 1, 0, 1), rejected, batch.last, upcoming, SLOTS
        )
        note()
        speculator = SimpleNamespace(
            draft_tokens=batch.drafts.clone(),
            input_buffers=buffers,
            sample_src_positions=sources,
            max_model_len=22,
            max_num_reqs=SLOTS,
            advance_draft_positions=advance,
        )
        module.TargetDependentARSpeculator._prepare_decode_inputs(
            speculator, inputs, rejected, 4, False, None
        )
        note()
        for index in (1, 2):
            out = (speculator.draft_tokens, torch.zeros(32, 8))
            drafted = (torch.randint(VOCAB, (4,)), step.fill_(index), torch.randn(4, 8))
            module.update_draft_inputs(
                *drafted, *out, buffers, sources, 4, torch.tensor(22).int(), 3, advance
            )
            note(*out)
        return seen

    name = "spec_decode.target_dependent_ar.speculator"
    kernels = ("prepare_prefill_inputs", "prepare_decode_inputs", "update_draft_inputs")
    compare_runs(scenario, *(f"{name}._{kernel}_kernel" for kernel in kernels))


@pytest.mark.parametrize("from_anchor", [True, False])
def test_building_a_block_drafters_inputs(compare_runs, batch, from_anchor):
    def scenario():
        buffers = vllm_module("input_batch").InputBuffers(SLOTS, 32, CPU)
        out = [*torch.randint(9, (3, 32)), *torch.randint(9, (3, SLOTS * 3)), torch.rand(SLOTS), -batch.seeds]
        verified = (ints(2, 1, 0, 1), ints(2, 0, 0, 0), batch.last, random_ints(9, 1, SLOTS))
        cache = (random_ints(5, SLOTS, 7), 4, 4, 0, 1, 1)
        vllm_module("spec_decode.dflash.speculator").prepare_dflash_inputs(
            buffers,
            *out,
            batch_inputs(batch),
            *verified,
            torch.rand(SLOTS),
            batch.seeds,
            *cache,
            *(77, 4 - from_anchor, 3, SLOTS, 32, 24, from_anchor),
        )
        return out, [value for value in vars(buffers).values() if isinstance(value, torch.Tensor)]

    compare_runs(scenario, "spec_decode.dflash.speculator._prepare_dflash_inputs_kernel")


@pytest.mark.parametrize("is_neox", [True, False])
def test_the_native_operators_match_vllms_reference_forms(is_neox):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    from foredraft.engine.cpu import operators

    positions, query, table = torch.randint(50, (7,)), torch.randn(7, 64), torch.randn(50, 16)
    expected, _ = RotaryEmbedding.forward_static(positions, query.clone(), None, 32, 16, table, is_neox)
    operators.rotary_embedding(positions, query, None, 32, table, is_neox)
    torch.testing.assert_close(query, expected)
    keys, weights = torch.randn(2, 7, 3, 32), torch.randn(2, 32)
    operators.rms_norm(out := torch.empty_like(keys), keys, weights, 1e-6)
    torch.testing.assert_close(
        out[1], keys[1] * (keys[1].square().mean(-1, True) + 1e-6).rsqrt() * weights[1]
    )


def test_every_replacement_was_compared_above(replacements):
    assert checked == replacements.keys()
