"""The cases of traps.md that no other file has."""

import ast
import faulthandler
import os
import re
import sys
from pathlib import Path

import heads
import pytest
import ranks
import simulated_graphs
import torch
from checkpoints import PROMPTS, VOCABULARY, Script, checkpoint, edited, greedy, load, plain
from eagles import NaiveDrafter, eagle
from heads import Head, check, compiled, inputs

import compile_passes
from compile_passes.passes.argmax import MIN_WIDTH
from compile_passes.piecewise import capture
from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.decoding import engine

TESTS = Path(__file__).parent
TREE = {"eagle_choices": [[0], [1], [0, 0]]}
RELAXED = {
    "use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 3, "relaxed_delta": 0.5,
    "begin_thinking_phase_token": 9, "end_thinking_phase_token": 10,
}  # fmt: skip
SHARED_HEAD = {"enable_attention_dp": True, "enable_lm_head_tp_in_adp": True}


def test_the_table_names_tests_that_exist():
    table = (TESTS / "traps.md").read_text()
    rows = re.findall(r"^\| (\d+) \|.+\|(.+)\|$", table, re.MULTILINE)
    assert [int(number) for number, _ in rows] == list(range(1, 28))
    assert all(re.search(r"`(\w+/)*test_\w+\.py", tests) for _, tests in rows)
    for file, name in re.findall(r"`([^`]+?)::([^`]+)`", table):
        module = ast.parse((TESTS / file).read_text())
        functions = [node.name for node in module.body if isinstance(node, ast.FunctionDef)]
        assert name.startswith("test_") and name in functions, f"{file} has no test {name}"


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


def test_compiled_picks_are_eagers_on_nan_and_on_views(device):
    def picks(narrow, wide, transposed, last, weight):
        tokens = [(hidden @ weight.T).argmax(-1) for hidden in (transposed, last)]
        return narrow.argmax(-1), wide.argmax(-1), *tokens

    narrow = torch.tensor([[torch.nan, 4.6], [4.6, torch.nan]], device=device)
    wide = torch.nn.functional.pad(narrow, [0, MIN_WIDTH])
    hidden, weight = (torch.randint(-3, 4, s).float().to(device) for s in ((4, 3, 32), (130, 32)))
    hidden[1] = torch.nan
    transposed = hidden[:, 0].T.contiguous().T
    report = check(picks, narrow, wide, transposed, hidden[:, -1], weight)
    assert report.fusions == {"argmax": 1, "lm_head_argmax": 2}


def test_a_compiled_head_rounds_before_it_compares(device):
    hidden = torch.ones(1, 2, dtype=torch.bfloat16, device=device)
    weight = hidden.new_tensor([[1, 0], [1, 2**-9]])
    with compile_passes.record() as report:
        assert compiled(lambda h, w: (h @ w.T).float().argmax(-1))(hidden, weight).item() == 0
    assert report.fusions == {"lm_head_argmax": 1}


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


def test_a_drafters_replay_leaves_the_targets_results(monkeypatch, device):
    """The target is captured for four rows, and not for five."""
    if device == "cpu":
        simulated_graphs.install(monkeypatch)
    monkeypatch.setattr(capture, "MAX_RESULT_BYTES", 4 * 32 * 4)
    weight = torch.randint(-2, 3, (32, 32)).float().to(device)
    target = compiled(lambda x: x @ weight, dynamic=False)
    drafter = compiled(lambda x: x @ weight @ weight[0, :, None], dynamic=False)
    for rows, captures in [(4, 2), (5, 1)]:
        batches = [torch.randint(-2, 3, (rows, 32)).float().to(device) for _ in range(4)]
        kept = []
        with compile_passes.record() as report:
            for _ in range(2):  # first, so that the target's results may lie in its temporaries
                drafter(batches[0])
            for batch in batches:
                kept.append(target(batch))
                drafter(kept[-1])
        torch.testing.assert_close(kept, [batch @ weight for batch in batches])
        assert report.captures == captures, report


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


def _draft(head, depth, ids, hidden):
    drafts = []
    for _ in range(depth):
        hidden = head.stem(ids, hidden)
        drafts.append(ids := head.logits(hidden).argmax(-1))
    return drafts


def _compile_draft_loops(mesh, cache, cases):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    counters = torch._dynamo.utils.counters
    for depth, misses in cases:
        counters.clear()
        report = check(_draft, Head(), depth, *inputs(4), dynamic=False)
        assert report.fusions == {"eh_proj": depth, "lm_head_argmax": depth}
        assert counters["inductor"]["fxgraph_cache_miss"] == misses


def test_draft_lengths_share_a_cache_directory(tmp_path):
    """Each run is a new process. The second must compile three drafts, and load two."""
    ranks.run(1, _compile_draft_loops, tmp_path, [(2, 1)])
    ranks.run(1, _compile_draft_loops, tmp_path, [(3, 1), (2, 0)])


@pytest.mark.parametrize(
    "norm", [heads.LlamaNorm, heads.GemmaNorm, heads.TorchNorm, heads.FunctionalNorm]
)
def test_a_spelling_fuses_with_any_dimensions_and_eps(norm):
    models = [Head(norm, [eps] * 3) for eps in (1e-5, 1e-6)]

    def every_case(*batches):
        logits = [head.logits(head.stem(*batch)) for head in models for batch in batches]
        return logits, [each.argmax(-1) for each in logits]

    # Small enough for a wrong eps to show.
    batches = [(ids, hidden / 1000) for ids, hidden in (inputs(5), inputs(2, 3))]
    report = check(every_case, *batches)
    assert (report.fusions, report.misses) == ({"eh_proj": 4, "lm_head_argmax": 4}, [])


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
