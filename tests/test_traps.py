"""Faults that other speculative decoders have had."""

import faulthandler
import sys

import pytest
import ranks
import torch
from checkpoints import PROMPTS, VOCABULARY, Script, checkpoint, edited, greedy, load, plain
from eagles import NaiveDrafter, eagle

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.decoding import engine

TREE = {"eagle_choices": [[0], [1], [0, 0]]}
RELAXED = {
    "use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 3, "relaxed_delta": 0.5,
    "begin_thinking_phase_token": 9, "end_thinking_phase_token": 10,
}  # fmt: skip
SHARED_HEAD = {"enable_attention_dp": True, "enable_lm_head_tp_in_adp": True}


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {}),
        ({}, {"do_sample": True}),
        ({}, {"do_sample": True, "top_p": 0.9}),
        (RELAXED, {}),
        (TREE, {}),
        (TREE, {"do_sample": True}),
    ],
)
def test_nan_hidden_states_give_a_token_at_every_step(device, config, settings):
    decoder = load(checkpoint("llama", vocab_size=130), device, 2, **config)
    decoder.model.model.norm.weight.fill_(torch.nan)
    stream = decoder.stream(PROMPTS, 9, **settings)
    assert all(next(stream) + next(stream) + next(stream))
    assert [set(tokens) for tokens in stream.result.tokens] == [{0}] * 3


def test_bf16_text_differs_only_at_near_ties():
    """The other tests of this need a GPU."""
    decoder = load(checkpoint("llama"), dtype=torch.bfloat16)
    Script(decoder).follow(PROMPTS, greedy(checkpoint("llama"), "cpu", 14), 0.2)
    result = decoder.generate(PROMPTS, 14)
    assert result.stats.tokens_per_step > 1
    exact = decoder.model.float()
    for prompt, tokens in zip(PROMPTS, result.tokens, strict=True):
        logits = exact(torch.tensor([prompt + tokens])).logits[0, -15:-1]
        gaps = logits.amax(1) - logits[range(14), tokens]
        assert gaps.max() < 16 * torch.finfo(torch.bfloat16).eps


@pytest.fixture
def no_hang():
    """Ends the process, since nothing can interrupt the wait for a stuck kernel."""
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize("config", [{}, {"use_mtp_vanilla": True}, TREE])
def test_a_padding_row_after_a_full_cache(monkeypatch, no_hang, capturing, config):
    """Five requests replay the graph of six, which had just used all the room in their slots."""
    monkeypatch.setattr(engine, "MIN_REACH", 32)
    decoder = capturing(checkpoint("llama"), 2, **config)
    own = decoder._engine()
    count = 32 - len(PROMPTS[2]) - 3 - own.passes.drafter.overhang
    decoder.generate([PROMPTS[2]] * 6, count)
    graphs, caches = dict(own.graphs), (own.passes.cache, own.passes.drafter.cache)
    assert (own.capacity, len(graphs)) == (32, 1)
    buffers = [buffer for cache in caches for layer in cache._layers for buffer in layer]
    sixth = slice(5 * 32, 6 * 32)
    before = [buffer[sixth].clone() for buffer in buffers]

    prompts = [PROMPTS[2][start : 2 * start + 1] for start in range(5)]
    assert decoder.generate(prompts, 6).tokens == [plain(decoder.model, p, 6) for p in prompts]
    assert own.graphs == graphs
    torch.testing.assert_close([buffer[sixth] for buffer in buffers], before, rtol=0, atol=0)


def test_a_prompt_as_long_as_a_captured_step(capturing):
    decoder = capturing(checkpoint("llama"), 3)
    decoder.generate(PROMPTS[:1], 6)
    assert {key[0] for key in decoder._engine().graphs} == {"prefill", "step"}
    for length in range(1, 7):
        prompt = PROMPTS[2][:length]
        assert decoder.generate([prompt], 6).tokens == [plain(decoder.model, prompt, 6)]


@pytest.mark.parametrize("modules", [1, 2])
def test_rows_that_accept_none_and_all_draft_as_when_alone(device, modules):
    folder = checkpoint("llama", modules)
    first, second, _ = greedy(folder, device, 14)
    texts = [[(token + 1) % VOCABULARY for token in first], second]
    decoder = load(folder, device, 3)
    script = Script(decoder)

    def after_a_step(rows):
        script.follow(PROMPTS[rows], texts[rows])
        stream = decoder.stream(PROMPTS[rows], 14)
        next(stream)
        return list(zip(map(len, next(stream)), script.real_drafts.tolist(), strict=True))

    together = after_a_step(slice(2))
    assert [count for count, _ in together] == [1, 4]
    assert together == after_a_step(slice(1)) + after_a_step(slice(1, 2))


def test_draft_logits_equal_a_pass_written_out(device):
    decoder = load(checkpoint("llama"), device, 2)
    naive, seen = NaiveDrafter(load(checkpoint("llama"), device, 0).model), []
    decoder.model.lm_head.register_forward_hook(lambda _, x, logits: seen.append(logits))
    stream = decoder.stream(PROMPTS[:1], 14)
    for _ in range(2):  # after the prompt, and after a step
        next(stream)
        text, drafts = PROMPTS[0] + stream.result.tokens[0], []
        for logits in seen[-2:]:
            logprobs, tokens = zip(*naive.children(text, drafts), strict=True)
            ours = logits.flatten().log_softmax(0)[list(tokens)].tolist()
            assert ours == pytest.approx(logprobs, abs=1e-3)
            drafts.append(tokens[0])


def _mapped_drafts(mesh, target, drafter):
    expected = load(target, drafts=2, speculative_model=drafter).generate(
        PROMPTS, 6, record_trees=True
    )
    assert {token for own in expected.trees for tree in own for token in tree.tokens[1:]} == {5, 9}
    for settings in ({}, SHARED_HEAD):
        config = SpeculativeConfig(max_draft_len=2, speculative_model=drafter, **settings)
        decoder = SpeculativeDecoder.from_pretrained(
            target, config, compile=False, device_mesh=mesh
        )
        head = decoder.mtp_modules[0].lm_head
        assert len(head.weight) < 3
        type(head).forward = lambda *_: pytest.fail("the logits were gathered")
        assert decoder.generate(PROMPTS, 6, record_trees=True) == expected


def test_a_sharded_reduced_head_maps_its_drafts_without_logits(tmp_path):
    def keep_three_rows(tensors):
        """One of the last two always wins, and they lie on different ranks."""
        tensors["lm_head.weight"] = tensors["lm_head.weight"][0] * torch.tensor([[0], [1], [-1]])
        tensors["d2t"] = torch.tensor([0, 4, 7])
        del tensors["t2d"]

    drafter = edited(eagle(3), tmp_path, keep_three_rows)
    ranks.run(2, _mapped_drafts, checkpoint("llama"), str(drafter))
