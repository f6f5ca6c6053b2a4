"""Each replacement for one of vLLM's Triton kernels, against the original in Triton's interpreter."""

import copy
import importlib
import os
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import Tensor

from foredraft.engine.plugins import cpu_environment

pytestmark = pytest.mark.engine

CPU = torch.device("cpu")
SLOTS = 6
VOCAB = 1500
MASK_WORDS = 47  # of 32 bits, enough for VOCAB
MAX_TOKENS = 32  # in a batch

COMPARED = set()  # filled by `compares` as this file is imported


def qualified(name):
    """Names here are relative to vLLM's model runner, unless they start with `vllm.`."""
    return name if name.startswith("vllm.") else f"vllm.v1.worker.gpu.{name}"


def vllm_module(name):
    return importlib.import_module(qualified(name))


def compares(*names):
    """Give a test the `comparison` of these functions or kernels with their replacements."""
    names = [qualified(name) for name in names]
    COMPARED.update(names)
    return pytest.mark.parametrize("comparison", [names], ids=["replaced"], indirect=True)


class CountedKernel:
    """A kernel that counts its launches."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.launches = 0

    def __getitem__(self, grid):
        self.launches += 1
        return self.kernel[grid]


class Comparison:
    """Checks some replacements, given by qualified name, against what they replace."""

    def __init__(self, replacements):
        self.replacements = replacements

    def call(self, view=lambda result: result, **arguments):
        """Call a function and its replacement on copies of the arguments. Results and effects must agree."""
        ((name, replacement),) = self.replacements.items()
        module, _, attribute = name.rpartition(".")
        original = getattr(vllm_module(module), attribute)
        theirs = copy.deepcopy(arguments)
        ours = copy.deepcopy(arguments)
        expected = view(original(**theirs))
        result = view(replacement(**ours))
        torch.testing.assert_close((result, ours), (expected, theirs), rtol=1e-5, atol=1e-5)
        return result

    def run(self, scenario):
        """Run a scenario through vLLM's own code, with and without the kernels replaced. It must agree."""
        random_state = torch.get_rng_state()
        expected = scenario()
        torch.set_rng_state(random_state)
        kernels = {name: CountedKernel(kernel) for name, kernel in self.replacements.items()}
        with pytest.MonkeyPatch.context() as patcher:
            for name, kernel in kernels.items():
                patcher.setattr(name, kernel)
            result = scenario()
        assert [name for name, kernel in kernels.items() if kernel.launches == 0] == []
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        return result


@pytest.fixture(scope="module")
def replacements():
    with patch.dict(os.environ, cpu_environment(1)):
        import vllm.v1.worker.cpu.shm  # noqa: F401

        from foredraft.engine.cpu.step import REPLACEMENTS

        yield REPLACEMENTS


@pytest.fixture
def comparison(request, replacements):
    return Comparison({name: replacements[name] for name in request.param})


@pytest.fixture(autouse=True, params=range(2))
def seed(request):
    torch.manual_seed(request.param)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def random_ints(limit, *shape):
    return torch.randint(limit, shape, dtype=torch.int32)


def random_longs(limit, *shape):
    return torch.randint(limit, shape)


def random_seeds(count):
    return torch.randint(-(2**62), 2**62, (count,))


def random_masks(count):
    return torch.randint(-(2**31), 2**31, (count, MASK_WORDS)).int()


@dataclass
class Batch:
    """A step's tensors, under vLLM's names. It also serves as a stand-in for vLLM's `InputBatch`."""

    num_reqs: int
    num_tokens: int
    # By row.
    idx_mapping: Tensor
    query_start_loc: Tensor
    cu_num_logits: Tensor
    seq_lens: Tensor
    num_sampled: Tensor
    num_rejected: Tensor
    # By token.
    input_ids: Tensor
    positions: Tensor
    # By row of logits.
    logits: Tensor
    logits_indices: Tensor
    expanded_idx_mapping: Tensor
    expanded_local_pos: Tensor
    # By slot.
    num_computed_tokens: Tensor
    prefill_len: Tensor
    total_len: Tensor
    all_token_ids: Tensor
    last_sampled_tokens: Tensor
    draft_tokens: Tensor
    seeds: Tensor

    @property
    def query_start_loc_np(self):
        return self.query_start_loc.numpy()

    @property
    def num_scheduled_tokens(self):
        return self.query_start_loc.diff().numpy()

    def pick(self, *names):
        """Some of the tensors, as keyword arguments."""
        return {name: getattr(self, name) for name in names}


@pytest.fixture
def batch():
    """Four requests: verifying three drafts, decoding plainly, mid-prefill, and ending a prefill."""
    slots = torch.randperm(SLOTS)[:4]

    def by_slot(*values):
        state = torch.zeros(SLOTS, dtype=torch.int32)
        state[slots] = ints(*values)
        return state

    return Batch(
        num_reqs=4,
        num_tokens=15,
        idx_mapping=slots,
        query_start_loc=ints(0, 4, 5, 12, 15),
        cu_num_logits=ints(0, 4, 5, 6, 7),
        seq_lens=ints(24, 10, 10, 10),
        num_sampled=ints(2, 1, 0, 1),
        num_rejected=ints(2, 0, 0, 0),
        input_ids=random_ints(VOCAB, 20),
        positions=torch.tensor([20, 21, 22, 23, 9, *range(3, 10), 7, 8, 9]),
        logits=3 * torch.randn(7, VOCAB),
        logits_indices=torch.tensor([0, 1, 2, 3, 4, 11, 14]),
        expanded_idx_mapping=slots[[0, 0, 0, 0, 1, 2, 3]],
        expanded_local_pos=ints(0, 1, 2, 3, 0, 0, 0),
        num_computed_tokens=by_slot(20, 9, 3, 7),
        prefill_len=by_slot(10, 5, 30, 10),
        total_len=by_slot(21, 10, 30, 10),
        all_token_ids=random_ints(VOCAB, SLOTS, 40),
        last_sampled_tokens=random_longs(VOCAB, SLOTS, 1),
        draft_tokens=random_longs(VOCAB, SLOTS, 3),
        seeds=random_seeds(SLOTS),
    )


def input_buffers():
    return vllm_module("input_batch").InputBuffers(SLOTS, MAX_TOKENS, CPU)


def tensors_in(buffers):
    return [value for value in vars(buffers).values() if isinstance(value, Tensor)]


def test_every_replacement_is_compared(replacements):
    assert replacements.keys() == COMPARED


# Building a step's inputs, and committing its results.


@compares("input_batch.prepare_prefill_inputs")
def test_copying_prefill_chunks_into_the_batch(comparison, batch):
    comparison.call(
        next_prefill_tokens=random_ints(9, 2, SLOTS),
        **batch.pick("input_ids", "idx_mapping", "query_start_loc"),
        **batch.pick("all_token_ids", "prefill_len", "num_computed_tokens"),
    )


@compares("input_batch.prepare_pos_seq_lens")
def test_positions_and_lengths(comparison, batch):
    comparison.call(
        pos=random_longs(VOCAB, 20),
        seq_lens=random_ints(9, SLOTS),
        **batch.pick("idx_mapping", "query_start_loc", "num_computed_tokens"),
    )


@compares("input_batch.combine_sampled_and_draft_tokens")
def test_copying_last_tokens_and_proposals_into_the_batch(comparison, batch):
    indices = comparison.call(
        num_logits=len(batch.logits),
        **batch.pick("input_ids", "idx_mapping", "query_start_loc", "seq_lens", "cu_num_logits"),
        **batch.pick("last_sampled_tokens", "prefill_len", "draft_tokens"),
    )
    assert torch.equal(indices, batch.logits_indices)


@compares("input_batch.expand_idx_mapping")
def test_finding_the_slot_of_each_row_of_logits(comparison, batch):
    comparison.call(
        total_num_logits=len(batch.logits), max_expand_len=4, **batch.pick("idx_mapping", "cu_num_logits")
    )


@compares("spec_decode.rejection_sampler.gather_draft_sampled")
@pytest.mark.parametrize("longer_prefill", [0, 15])
def test_gathering_the_tokens_to_verify(comparison, batch, longer_prefill):
    comparison.call(
        prefill_len=batch.prefill_len + longer_prefill,
        **batch.pick("input_ids", "positions", "logits_indices"),
        **batch.pick("expanded_idx_mapping", "expanded_local_pos"),
    )


@compares("input_batch.get_num_sampled_and_rejected")
def test_counting_committed_and_rejected_tokens(comparison, batch):
    comparison.call(
        num_sampled=ints(3, 1, 1, 1), **batch.pick("seq_lens", "cu_num_logits", "idx_mapping", "prefill_len")
    )


@compares("input_batch.post_update")
@pytest.mark.parametrize("counts_output", [False, True])
def test_committing_tokens(comparison, batch, counts_output):
    comparison.call(
        output_bin_counts=random_ints(3, SLOTS, VOCAB) if counts_output else None,
        sampled_tokens=random_longs(3, 4, 4),
        num_sampled=ints(3, 1, 0, 1),
        num_rejected=ints(1, 0, 0, 0),
        **batch.pick("idx_mapping", "query_start_loc"),
        **batch.pick("num_computed_tokens", "last_sampled_tokens", "all_token_ids", "total_len"),
    )


@compares(
    "buffer_utils._apply_write_kernel",
    "block_table._gather_block_tables_kernel",
    "block_table._compute_slot_mappings_kernel",
)
@pytest.mark.parametrize(("block_sizes", "window_reach"), [([4], [0]), ([4, 8], [6, 0])])
def test_block_tables(comparison, batch, block_sizes, window_reach):
    groups = len(block_sizes)

    def scenario():
        tables = vllm_module("block_table").BlockTables(
            block_sizes=block_sizes,
            max_num_reqs=SLOTS,
            max_num_batched_tokens=MAX_TOKENS,
            max_num_blocks_per_group=[12] * groups,
            device=CPU,
            sliding_window_reach=window_reach,
        )
        for count, overwrite in ((5, True), (3, False)):
            for slot in range(SLOTS):
                tables.append_block_ids(slot, torch.randint(1, 99, (groups, count)).tolist(), overwrite)
            tables.apply_staged_writes()
        tables.gather_block_tables(torch.arange(SLOTS), SLOTS)  # leaves rows for the next one to clear
        gathered = tables.gather_block_tables(
            batch.idx_mapping, num_reqs_padded=5, num_computed_tokens=batch.num_computed_tokens
        )
        cache_slots = tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, num_tokens_padded=20
        )
        vector = vllm_module("buffer_utils").StagedWriteTensor(SLOTS, torch.int32, CPU)
        vector.stage_write_elem(4, 7)
        vector.apply_write()
        return [*gathered, cache_slots, vector.gpu]

    comparison.run(scenario)


# Sampling.


@compares("sample.gumbel.gumbel_sample")
def test_sampling_draws_the_same_tokens_from_the_same_seeds(comparison, batch):
    arguments = {
        "logits": batch.logits / 3,
        "expanded_idx_mapping": batch.expanded_idx_mapping,
        "temperature": torch.tensor([0, 1, 1, 0.5, 1, 0]),
        "seed": batch.seeds,
        "pos": random_longs(5000, 7),
    }
    tokens = comparison.call(**arguments, apply_temperature=False, is_drafting=False, use_fp64=False)
    assert not torch.equal(tokens, batch.logits.argmax(-1))
    comparison.call(**arguments, apply_temperature=True, is_drafting=True)  # falls back to the original


@compares("spec_decode.rejection_sampler_utils.rejection_sample")
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_verification_commits_the_same_tokens(comparison, temperature):
    requests = 24
    rows_each = 4
    rows = requests * rows_each
    vocab = 200
    logits = torch.randn(rows, vocab)
    inputs = random_ints(vocab, rows)
    logits[range(rows - 1), inputs[1:].long()] += 5 * temperature + 3.5  # so that most drafts are accepted
    inputs[[6, 13]] = -1
    slots = torch.randperm(requests)

    def committed(result):
        tokens, counts = result
        return [row[:count] for row, count in zip(tokens, counts, strict=True)]

    results = comparison.call(
        view=committed,
        target_logits=logits,
        draft_logits_cache=None,
        draft_sampled=inputs,
        cu_num_logits=torch.arange(0, rows + 1, rows_each, dtype=torch.int32),
        pos=random_longs(9000, rows),
        idx_mapping=slots,
        expanded_idx_mapping=slots.repeat_interleave(rows_each),
        expanded_local_pos=ints(*range(rows_each)).repeat(requests),
        temperature=torch.full((requests,), temperature),
        seed=random_seeds(requests),
        num_speculative_steps=rows_each - 1,
    )
    assert len({len(tokens) for tokens in results}) > 2


@compares("sample.gumbel.apply_temperature")
def test_temperature(comparison, batch):
    temperature = torch.tensor([0, 1, 0.3, 2, 0.7, 0])
    comparison.call(temperature=temperature, **batch.pick("logits", "expanded_idx_mapping"))


@compares("sample.min_p.apply_min_p")
def test_min_p(comparison, batch):
    min_p = torch.tensor([0, 0.1, 0.5, 0.01, 1, 0])
    comparison.call(min_p=min_p, **batch.pick("logits", "expanded_idx_mapping"))


@compares("sample.penalties.apply_penalties")
def test_penalties(comparison, batch):
    comparison.call(
        token_ids=random_ints(3, 7),
        repetition_penalty=torch.tensor([1, 1.3, 1, 0.8, 1.1, 1]),
        frequency_penalty=torch.tensor([0, 0, 0.5, 0.2, 1, 0]),
        presence_penalty=torch.tensor([0, 0.4, 0, 0, 1, 1]),
        prompt_bin_mask=random_masks(SLOTS),
        output_bin_counts=random_ints(3, SLOTS, VOCAB),
        **batch.pick("logits", "expanded_idx_mapping", "expanded_local_pos"),
    )


@pytest.mark.parametrize("restores", [0, 1])
@pytest.mark.parametrize("allowed", [0, 2, 4])
@compares("sample.logit_bias.apply_logit_bias")
def test_allowed_tokens_biases_and_min_tokens(comparison, batch, allowed, restores):
    """With two allowed tokens, the stop tokens are all that is left."""
    tokens = ints(7, 1400, 3, 90).repeat(SLOTS, 1)
    comparison.call(
        pos=torch.arange(7),
        num_allowed_token_ids=ints(allowed).repeat(SLOTS),
        allowed_token_ids=tokens,
        num_logit_bias=random_ints(5, SLOTS),
        logit_bias_token_ids=tokens.flip(1),
        logit_bias=torch.randn(SLOTS, 4),
        min_lens=ints(5).repeat(SLOTS),
        num_stop_token_ids=ints(2).repeat(SLOTS),
        restore_when_all_masked=ints(restores).repeat(SLOTS),
        stop_token_ids=tokens,
        check_all_masked_rows=bool(restores),
        **batch.pick("logits", "expanded_idx_mapping"),
    )


@compares("sample.bad_words.apply_bad_words")
def test_bad_words(comparison, batch):
    """Words of one to three tokens, of which all but the last are 0 or 1, so that many match."""
    words = random_ints(2, SLOTS, 9)
    words[:, [0, 2, 5, 8]] = ints(10, 11, 12, 13)
    comparison.call(
        bad_word_token_ids=words,
        bad_word_offsets=ints(0, 1, 3, 6, 9).repeat(SLOTS, 1),
        num_bad_words=ints(4, 4, 0, 4, 3, 4),
        all_token_ids=random_ints(2, SLOTS, 8),
        prompt_len=ints(3, 3, 3, 3, 3, 3),
        total_len=ints(3, 4, 5, 8, 3, 6),
        input_ids=random_ints(2, 7),
        max_num_bad_words=4,
        **batch.pick("logits", "expanded_idx_mapping", "expanded_local_pos"),
    )


@compares("vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton")
def test_top_k_and_top_p(comparison, batch):
    """The original kernel does not run in the interpreter, so this is against vLLM's reference for it."""
    (replacement,) = comparison.replacements.values()
    reference = vllm_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p_pytorch
    top_k = ints(1, 5, 50, VOCAB, VOCAB, 20, 300)
    top_p = torch.tensor([1, 0.5, 0.9, 0.8, 1, 1, 0.01])
    for k, p in ((top_k, None), (None, top_p), (top_k, top_p)):
        assert torch.equal(replacement(batch.logits.clone(), k, p), reference(batch.logits.clone(), k, p))


@compares("sample.logprob.compute_token_logprobs")
def test_log_probabilities(comparison, batch):
    comparison.call(logits=batch.logits, token_ids=random_longs(VOCAB, 7, 3))


@compares("sample.logprob._ranks_kernel")
def test_ranks(comparison, batch):
    def scenario():
        scores = vllm_module("sample.logprob").compute_topk_scores(batch.logits, 0, random_longs(VOCAB, 7))
        return scores.selected_token_ranks

    comparison.run(scenario)


@compares("structured_outputs._apply_grammar_bitmask_kernel")
def test_grammar_masks(comparison, batch):
    def scenario():
        logits = batch.logits.clone()
        places = ints(0, 1, 2, 3, 8, 9, 10, 11)  # four each for the first request and the third
        masks = random_masks(len(places))
        launch = vllm_module("structured_outputs")._apply_grammar_bitmask_kernel[len(places), 1]
        launch(logits, VOCAB, places, batch.cu_num_logits, masks, MASK_WORDS, VOCAB, MASK_STRIDE=4)
        return logits

    comparison.run(scenario)


# Drafting without a model.

FILLER = 9  # each request's last token, which is not in the sequences' alphabet


def lookup_rounds(speculator_class, rounds, **options):
    """Propose for sequences over an alphabet of three, which then finish. Also returns the speculator."""
    requests = 4
    max_model_len = 32
    stand_in_config = SimpleNamespace(
        speculative_config=SimpleNamespace(
            num_speculative_tokens=3, enable_adaptive_verification=False, **options
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=requests),
        model_config=SimpleNamespace(max_model_len=max_model_len),
    )
    states = vllm_module("states").RequestState(
        max_num_reqs=requests,
        max_model_len=max_model_len,
        max_num_batched_tokens=MAX_TOKENS,
        num_speculative_steps=3,
        vocab_size=3,
        device=CPU,
    )
    states.req_id_to_index = {str(slot): slot for slot in range(requests)}
    speculator = speculator_class(stand_in_config, CPU, states)
    proposals = []
    for _ in range(rounds):
        states.all_token_ids.gpu[:] = random_ints(3, requests, max_model_len)
        states.total_len.gpu[:] = 1 + random_ints(30, requests)
        proposal = speculator.propose(
            input_batch=SimpleNamespace(num_reqs=requests, idx_mapping=torch.randperm(requests)),
            num_sampled=ints(1, 2, 0, 1),
            last_sampled=torch.full((requests, 1), FILLER),
            **dict.fromkeys(["attn_metadata", "slot_mappings", "last_hidden_states", "aux_hidden_states"]),
            **dict.fromkeys(["num_rejected", "next_prefill_tokens", "temperature", "seeds"]),
        )
        proposals.append(proposal.clone())
        speculator.on_requests_finished(set(states.req_id_to_index))
    return torch.cat(proposals), speculator


@compares(
    "spec_decode.ngram.speculator._ngram_scan_kernel",
    "spec_decode.ngram.speculator._ngram_finalize_kernel",
)
def test_ngram_drafts(comparison):
    def scenario():
        ngram = vllm_module("spec_decode.ngram.speculator").NgramGPUSpeculator
        proposals, _ = lookup_rounds(ngram, rounds=4, prompt_lookup_min=2, prompt_lookup_max=4)
        return proposals

    is_filler = comparison.run(scenario) == FILLER
    assert is_filler.any()
    assert not is_filler.all()


@compares(
    "spec_decode.suffix.speculator._suffix_local_scan_kernel",
    "spec_decode.suffix.speculator._suffix_finalize_kernel",
    "spec_decode.suffix.speculator._suffix_ingest_kernel",
)
def test_suffix_drafts_and_corpus(comparison):
    def scenario():
        proposals, speculator = lookup_rounds(
            vllm_module("spec_decode.suffix.speculator").SuffixSpeculator,
            rounds=5,
            suffix_decoding_max_tree_depth=6,
            suffix_decoding_corpus_tokens=160,  # so that the corpus wraps around
            suffix_decoding_max_cached_requests=9,
        )
        return [proposals, speculator.corpus, speculator.table, speculator.corpus_head]

    with np.errstate(over="ignore"):  # the hash overflows on purpose
        comparison.run(scenario)


# Building a drafter's inputs. The output buffers start with random contents, to show what is left unwritten.


@compares("spec_decode.standalone_ar.speculator._prepare_prefill_inputs_kernel")
@pytest.mark.parametrize("max_model_len", [24, 40])
def test_building_a_draft_models_inputs(comparison, batch, max_model_len):
    def scenario():
        buffers = input_buffers()
        outputs = {
            "expanded_input_ids": random_ints(9, MAX_TOKENS),
            "expanded_positions": random_longs(9, MAX_TOKENS),
            "last_token_indices": random_longs(9, SLOTS),
        }
        vllm_module("spec_decode.standalone_ar.speculator").prepare_prefill_inputs(
            input_buffers=buffers,
            input_batch=batch,
            last_sampled=batch.last_sampled_tokens,
            num_rejected=batch.num_rejected,
            max_num_reqs=SLOTS,
            max_model_len=max_model_len,
            **outputs,
        )
        return outputs, tensors_in(buffers)

    comparison.run(scenario)


class HeadSteps:
    """A stand-in for a head's speculator, which has vLLM's own functions build the inputs of each step."""

    max_model_len = 22
    max_num_reqs = SLOTS

    def __init__(self, batch, advance_draft_positions):
        self._vllm = vllm_module("spec_decode.target_dependent_ar.speculator")
        self._batch = batch
        self.advance_draft_positions = advance_draft_positions
        self.input_buffers = input_buffers()
        self.last_token_indices = random_longs(9, SLOTS)
        self.sample_src_positions = random_longs(9, SLOTS)
        self.current_step = torch.tensor(2)
        self.draft_tokens = batch.draft_tokens.clone()
        self.hidden_states = torch.zeros(MAX_TOKENS, 8)

    def state(self):
        return copy.deepcopy(tensors_in(self) + tensors_in(self.input_buffers))

    def first_step(self):
        self._vllm.prepare_prefill_inputs(
            last_token_indices=self.last_token_indices,
            current_draft_step=self.current_step,
            input_buffers=self.input_buffers,
            input_batch=self._batch,
            last_sampled=self._batch.last_sampled_tokens,
            next_prefill_tokens=random_ints(9, 1, SLOTS),
            max_num_reqs=SLOTS,
            **self._batch.pick("num_sampled", "num_rejected"),
        )
        return self.state()

    def second_step(self):
        self._vllm.TargetDependentARSpeculator._prepare_decode_inputs(
            self,
            input_batch=self._batch,
            skip_attn=False,
            batch_desc=None,
            **self._batch.pick("num_rejected", "num_reqs"),
        )
        return self.state()

    def next_step(self, step):
        requests = self._batch.num_reqs
        self._vllm.update_draft_inputs(
            draft_tokens=random_longs(VOCAB, requests),
            current_draft_step=self.current_step.fill_(step),
            hidden_states=torch.randn(requests, 8),
            output_draft_tokens=self.draft_tokens,
            next_input_hidden_states=self.hidden_states,
            input_buffers=self.input_buffers,
            sample_src_positions=self.sample_src_positions,
            num_reqs=requests,
            max_model_len=torch.tensor(self.max_model_len).int(),
            num_speculative_steps=3,
            advance_draft_positions=self.advance_draft_positions,
        )
        return self.state()


@compares(
    "spec_decode.target_dependent_ar.speculator._prepare_prefill_inputs_kernel",
    "spec_decode.target_dependent_ar.speculator._prepare_decode_inputs_kernel",
    "spec_decode.target_dependent_ar.speculator._update_draft_inputs_kernel",
)
@pytest.mark.parametrize("advance_draft_positions", [True, False])
def test_building_a_heads_inputs_step_by_step(comparison, batch, advance_draft_positions):
    def scenario():
        head = HeadSteps(batch, advance_draft_positions)
        return [head.first_step(), head.second_step(), head.next_step(1), head.next_step(2)]

    comparison.run(scenario)


@compares("spec_decode.dflash.speculator._prepare_dflash_inputs_kernel")
@pytest.mark.parametrize(("sample_from_anchor", "query_length"), [(True, 3), (False, 4)])
def test_building_a_block_drafters_inputs(comparison, batch, sample_from_anchor, query_length):
    proposal_length = 3

    def scenario():
        buffers = input_buffers()
        outputs = {
            "query_slot_mapping": random_longs(9, MAX_TOKENS),
            "context_positions": random_longs(9, MAX_TOKENS),
            "context_slot_mapping": random_longs(9, MAX_TOKENS),
            "sample_indices": random_longs(9, SLOTS * proposal_length),
            "sample_pos": random_longs(9, SLOTS * proposal_length),
            "sample_idx_mapping": random_longs(9, SLOTS * proposal_length),
            "temperature": torch.rand(SLOTS),
            "seeds": random_seeds(SLOTS),
        }
        vllm_module("spec_decode.dflash.speculator").prepare_dflash_inputs(
            input_buffers=buffers,
            input_batch=batch,
            num_sampled=batch.num_sampled,
            num_rejected=batch.num_rejected,
            last_sampled=batch.last_sampled_tokens,
            next_prefill_tokens=random_ints(9, 1, SLOTS),
            input_temperature=torch.rand(SLOTS),
            input_seeds=batch.seeds,
            block_table=random_ints(5, SLOTS, 7),
            block_size=4,
            block_stride=4,
            cp_rank=0,
            cp_size=1,
            cp_interleave=1,
            parallel_drafting_token_id=77,
            num_query_per_req=query_length,
            num_speculative_steps=proposal_length,
            max_num_reqs=SLOTS,
            max_num_tokens=MAX_TOKENS,
            max_model_len=24,
            sample_from_anchor=sample_from_anchor,
            **outputs,
        )
        return outputs, tensors_in(buffers)

    comparison.run(scenario)
