"""Block drafters' drafts, against a pass written out. A wrong layout costs only acceptance."""

import functools

import codegen
import pytest
import torch
from blocks import (
    LAYOUTS,
    UNEQUAL_PROMPTS,
    VARIANTS,
    NaiveBlock,
    block_drafter,
    drafts_by_step,
    drafts_in,
)
from checkpoints import PROMPTS, VOCABULARY, checkpoint, edited, greedy, load
from engines import finish_by_replays, next_drafts, runner_of
from gemmas import gemma
from quantized_models import load_as
from releases import release

import compile_passes
from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.ops.sampling.add_gumbel_noise import Noise, first_counter

SLIDING = {"windows": (7, None)}
CASES = {
    "causal window": SLIDING,
    "two-way windows": {"windows": (7, 7), "causal": False},
    "a window within the block": {"windows": (None, 3), "causal": False},
    "a window of one": {"windows": (1, None)},
    "a window of three cache blocks": {"windows": (33, 33, 33)},
    "causal without a window": {"causal": True},
    "taps out of order": {"taps": (2, 0, 1)},
    "bias and own tables": {"bias": True, "own_tables": True},
    "reduced head": {"reduced": True},
    "fill-in": {"shifted": False},
    "shifted": {"shifted": True},
    "a block of 18": {"block_size": 18} | SLIDING,
}


def decoder_for(folder, device="cpu", drafts=None, target=None, **settings):
    drafts = drafts or drafts_in(folder)
    return load(target or checkpoint("llama"), device, drafts, speculative_model=folder, **settings)


def check_drafts(decoder, folder):
    naive, depth = NaiveBlock(decoder.model, folder), decoder.config.max_draft_len
    for text, drafts in drafts_by_step(decoder):
        assert drafts == naive(text)[:depth], f"after {len(text)} tokens"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.compat
def test_each_variant_in_each_layout(device, variant, layout):
    folder = block_drafter(variant, layout, **SLIDING)
    check_drafts(decoder_for(folder, device), folder)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_each_option_of_each_variant(device, case, variant):
    folder = block_drafter(variant, **CASES[case])
    check_drafts(decoder_for(folder, device), folder)


@pytest.mark.parametrize("drafts", [1, 3])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.many_cases
def test_fewer_drafts_are_the_start_of_the_whole_block(device, variant, drafts):
    folder = block_drafter(variant)
    check_drafts(decoder_for(folder, device, drafts), folder)


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *(("qwen3_5", variant) for variant in VARIANTS),
        *(
            pytest.param(f, "dflash", marks=pytest.mark.slow)
            for f in ("qwen3_5_moe", "deepseek_v3")
        ),
    ],
)
def test_targets_with_other_kinds_of_state(device, family, variant):
    folder = block_drafter(variant, **SLIDING)
    check_drafts(decoder_for(folder, device, target=release(family)[0]), folder)


@pytest.mark.parametrize("chunk", [5, pytest.param(2048, marks=pytest.mark.slow)])
def test_chunks_and_a_reused_prefix_change_nothing(device, chunk):
    folder = block_drafter(**SLIDING)
    decoder = decoder_for(folder, device, chunk=chunk, enable_prefix_caching=True)
    naive, [*_, prompt] = NaiveBlock(decoder.model, folder), UNEQUAL_PROMPTS
    [reply] = decoder.generate([prompt], 12).tokens
    for again in (prompt[:48], prompt + reply):
        stream = decoder.stream([again], 20)
        [first] = next(stream)
        assert next_drafts(decoder, 0) == naive(again + first)
        stream.close()


def test_hooked_layers_keep_their_spans():
    folder = block_drafter(windows=(7, None), causal=False)
    decoder = decoder_for(folder)
    for layer in decoder.mtp_modules[0].layers:
        layer.register_forward_hook(lambda *_: None)
    hooked = SpeculativeDecoder(
        decoder.model, decoder.config, compile=False, mtp_modules=decoder.mtp_modules
    )
    check_drafts(hooked, folder)


@pytest.mark.parametrize("reduced", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_sampled_drafts_share_the_models_noise(device, variant, reduced):
    folder, seeds, temperatures = block_drafter(variant, reduced=reduced), [3, 4, 5], [0.7, 0, 2.0]
    decoder = decoder_for(folder, device, chunk=64)
    naive = NaiveBlock(decoder.model, folder)
    settings = {"do_sample": True, "seed": seeds, "temperature": temperatures, "top_k": 0}
    expected = load(checkpoint("llama"), device, 0).generate(PROMPTS, 30, **settings).tokens

    def noise(row, place):
        first = torch.tensor(first_counter(seeds[row], 0), device=device)
        own = Noise(first, torch.tensor(float(temperatures[row]), device=device)).after(place)
        return own.reference(torch.zeros(VOCABULARY, device=device))

    stream = decoder.stream(PROMPTS, 30, **settings)
    for _ in range(3):
        next(stream)
        for row, tokens in enumerate(stream.result.tokens):
            text, own = PROMPTS[row] + tokens, functools.partial(noise, row)
            assert next_drafts(decoder, row) == naive(text, own)
            logits = decoder.model(torch.tensor([text[:-1]], device=device)).logits[0, -1]
            assert (logits + own(len(text) - 1)).argmax() == text[-1]
    list(stream)
    assert stream.result.tokens == expected


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.many_cases
def test_a_drafter_that_gives_nan_does_no_harm(device, variant):
    decoder = decoder_for(block_drafter(variant, reduced=True), device)
    decoder.mtp_modules[0].hidden_norm.weight.fill_(torch.nan)
    decoder.mtp_modules[0].norm.weight.fill_(torch.nan)
    assert decoder.generate(PROMPTS, 8).tokens == greedy(checkpoint("llama"), device, 8)


@pytest.mark.parametrize(("head_dim", "causal"), [(64, None), (128, False)])
def test_bf16_drafts_are_among_the_best(device, head_dim, causal):
    """A GPU has an attention kernel for these. Rounding may decide between close tokens."""
    folder = block_drafter(head_dim=head_dim, causal=causal, **SLIDING)
    decoder = decoder_for(folder, device, dtype=torch.bfloat16, chunk=128)
    naive = NaiveBlock(load(checkpoint("llama"), device, 0).model, folder)
    stream = decoder.stream(UNEQUAL_PROMPTS, 40)
    for _ in range(5):
        next(stream)
        for row, tokens in enumerate(stream.result.tokens):
            states = naive.rows(UNEQUAL_PROMPTS[row] + tokens)
            for state, draft in zip(states, next_drafts(decoder, row), strict=True):
                scores = naive.scores(state, None)
                assert scores[draft] > scores.max() - 0.15


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.many_cases
def test_captured_steps_draft_the_same(capturing, device, variant):
    folder = block_drafter(variant, **SLIDING)
    decoder = capturing(checkpoint("llama"), drafts_in(folder), speculative_model=folder)
    result = decoder.generate(UNEQUAL_PROMPTS, 10, record_trees=True)
    eager = decoder_for(folder, device, chunk=2048)
    assert result.trees == eager.generate(UNEQUAL_PROMPTS, 10, record_trees=True).trees


@pytest.mark.codegen_optional
@pytest.mark.parametrize(
    ("variant", "do_sample"),
    [
        ("dflash", False),
        pytest.param("dspark", False, marks=pytest.mark.slow),
        *(pytest.param(variant, True, marks=pytest.mark.slow) for variant in VARIANTS),
    ],
)
def test_compiled_steps_are_fused_and_draft_the_same(device, variant, do_sample):
    folder = block_drafter(variant, reduced=True, **SLIDING)
    decoder, eager = (
        decoder_for(folder, device, compile=way, chunk=2048, enable_prefix_caching=False)
        for way in (True, False)
    )
    settings = {"record_trees": True} | ({"do_sample": True, "seed": 1} if do_sample else {})
    with compile_passes.record() as report:
        result = decoder.generate(UNEQUAL_PROMPTS, 8, **settings)
    assert result == eager.generate(UNEQUAL_PROMPTS, 8, **settings)
    # One is the model's. The other variants add to the logits, or take several of the best.
    if variant == "dflash":
        assert report.fusions["lm_head_argmax"] >= 2
    if device == "cuda":
        finish_by_replays(decoder, decoder.stream(UNEQUAL_PROMPTS, 8, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "in_a_layer", "in_the_head"),
    [("dflash", 4, 0), ("dspark", 4, 3), ("dflash2", 6, 1)],
)
def test_linears_are_fused_and_only_a_plain_head_is_screened(variant, in_a_layer, in_the_head):
    """On a CPU, only quantised linears are fused."""
    config = SpeculativeConfig(
        max_draft_len=3, speculative_model=block_drafter(variant), draft_screen="int8"
    )
    decoder = load_as("fp8", checkpoint("llama"), compile=True, config=config, dtype="bfloat16")
    with codegen.skipped(), compile_passes.record() as report:
        decoder.generate(PROMPTS[:2], 4)
    of_the_model, of_the_context = 4, 2  # That is fc, and then all layers' keys and values.
    assert report.fusions["linear"] == of_the_model + of_the_context + in_a_layer + in_the_head
    [module] = runner_of(decoder).model.proposer.modules
    assert bool(report.screens) == bool(module.head_weights) == (variant == "dflash")


def test_copies_of_gemmas_tables_are_neither_scaled_nor_capped(tmp_path):
    model = load(gemma("12B"), drafts=0).model
    table = model.get_input_embeddings().weight.detach()

    def drafts(nudge):
        def copy(tensors):
            for name in ("embed_tokens.weight", "lm_head.weight"):
                tensors[name] = table.clone()
                tensors[name][0, 0] += nudge

        folder = edited(block_drafter("dspark", own_tables=True), tmp_path / str(nudge), copy)
        decoder = load(gemma("12B"), speculative_model=folder)
        return decoder.generate(PROMPTS[:1], 8, record_trees=True).trees

    assert drafts(0) == drafts(1e-6)
