"""Where ``draft_screen="auto"`` screens, and that it never changes the text."""

import json

import pytest
import ranks
import releases
import torch
from checkpoints import PROMPTS, checkpoint, load
from eagles import eagle
from engines import graphs_of

import compile_passes
from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.engine import auto_screen
from mtp_ops.ops.screening import screen_bound, screen_store

pytestmark = pytest.mark.codegen_optional

MB, GB = 10**6, 10**9
COUNT = 12


@pytest.mark.parametrize(
    ("settings", "options", "head", "spare", "expected"),
    [
        ({}, {}, 232 * MB, 60 * GB, True),
        ({}, {}, 77 * MB, 60 * GB, False),
        ({}, {}, 2543 * MB, 24 * GB, True),  # Qwen3.5-27B on a card of 80 GB.
        ({}, {}, 2543 * MB, 5 * GB, False),
        ({}, None, GB, 60 * GB, False),
        ({}, {"fusions": ["eh_proj"]}, GB, 60 * GB, False),
        ({}, {"fusions": ["lm_head_argmax"], "cudagraphs": False}, GB, 60 * GB, True),
        ({"use_mtp_vanilla": True}, {}, GB, 60 * GB, True),
        ({"max_draft_len": 0}, {}, GB, 60 * GB, False),
        ({"use_dynamic_tree": True}, {}, GB, 60 * GB, False),
        ({"eagle_choices": [[0], [1]]}, {}, GB, 60 * GB, False),
        ({"use_relaxed_acceptance_for_thinking": True}, {}, GB, 60 * GB, False),
    ],
)
def test_the_choice(settings, options, head, spare, expected):
    assert auto_screen.pays(SpeculativeConfig(**settings), options, head, spare) is expected


def allow_tiny_cpu_heads(set_attribute, free=10 * GB):
    set_attribute(auto_screen, "_DEVICES", ("cpu",))
    set_attribute(auto_screen, "_MIN_HEAD_BYTES", 0)
    set_attribute(auto_screen, "available_bytes", lambda device: free)


@pytest.fixture
def tiny_heads(monkeypatch):
    allow_tiny_cpu_heads(monkeypatch.setattr)


def screen_of(decoder):
    return decoder._engine().config.draft_screen


def copies_of(decoder):
    entry = screen_store._ENTRIES.get(decoder.model.lm_head.weight.untyped_storage())
    return list(entry.copies.values()) if entry else []


def test_the_cpu_is_not_screened(monkeypatch):
    monkeypatch.setattr(auto_screen, "_MIN_HEAD_BYTES", 0)
    monkeypatch.setattr(auto_screen, "available_bytes", lambda device: 10 * GB)
    decoder = load(checkpoint("llama"), compile=True)
    assert (decoder.config.draft_screen, screen_of(decoder)) == ("auto", None)


@pytest.mark.parametrize(
    ("settings", "screen"),
    [
        ({}, "int4"),
        ({"draft_screen": None}, None),
        ({"compile": False}, None),
        ({"drafts": 0}, None),
        # A token takes 256 bytes in each of three layers, or of five in vanilla mode.
        ({"max_cache_tokens": 8 * 10**6}, "int4"),
        ({"max_cache_tokens": 8 * 10**6, "use_mtp_vanilla": True}, None),
        ({"max_cache_tokens": 12 * 10**6}, None),
        ({"max_cache_tokens": 12 * 10**6, "draft_screen": "int4"}, "int4"),
    ],
)
def test_the_decoders_settings_count(tiny_heads, settings, screen):
    assert screen_of(load(checkpoint("llama"), **{"compile": True} | settings)) == screen


def test_the_drafters_own_head_counts(tiny_heads, monkeypatch):
    decoder = load(checkpoint("llama"), compile=True, speculative_model=eagle(3))
    own, targets = (part.lm_head.weight.nbytes for part in (*decoder.mtp_modules, decoder.model))
    assert own < targets
    monkeypatch.setattr(auto_screen, "_MIN_HEAD_BYTES", targets)
    assert screen_of(decoder) is None
    assert screen_of(load(checkpoint("llama"), compile=True)) == "int4"


@pytest.mark.parametrize("change", ["two matrices", "inference tensor"])
def test_the_choice_follows_a_head_that_cannot_be_screened(tiny_heads, change):
    decoder = load(checkpoint("llama"), compile=True)
    head = decoder.model.lm_head
    assert screen_of(decoder) == "int4"
    if change == "two matrices":
        head.adapter = torch.nn.Linear(head.in_features, 2)
    else:
        with torch.inference_mode():
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    assert screen_of(decoder) is None


def _one_rank_is_full(mesh, folder):
    for free, screen in ((10 * GB, "int4"), (10 * GB * mesh.get_local_rank(), None)):
        allow_tiny_cpu_heads(setattr, free)
        decoder = SpeculativeDecoder.from_pretrained(folder, device="cpu", device_mesh=mesh)
        assert screen_of(decoder) == screen


@pytest.mark.slow
def test_ranks_screen_only_if_all_can():
    ranks.run(2, _one_rank_is_full, checkpoint("llama"))


def drafts_of(result):
    return [[step.tokens[1:] for step in steps] for steps in result.trees]


@pytest.mark.slow
def test_a_bad_guess_changes_neither_greedy_nor_sampled_text(tiny_heads, monkeypatch):
    survivors = screen_bound.survivors
    monkeypatch.setattr(screen_bound, "survivors", lambda *args: ~survivors(*args))
    auto, off = (load(checkpoint("llama"), compile=True, draft_screen=s) for s in ("auto", None))
    ours, plain = (each.generate(PROMPTS, COUNT, record_trees=True) for each in (auto, off))
    assert ours.tokens == plain.tokens
    assert drafts_of(ours) != drafts_of(plain)

    # The greedy request leaves last, so the batch goes from one kind of step to the other.
    settings = {"do_sample": True, "temperature": [1.0, 0.0, 1.0], "seed": 5}
    settings["record_trees"], limits = True, [COUNT, 2 * COUNT, COUNT]
    ours, plain = (each.generate(PROMPTS, limits, **settings) for each in (auto, off))
    assert ours.tokens == plain.tokens
    assert drafts_of(ours)[0] != drafts_of(plain)[0]


@pytest.mark.slow
def test_the_default_screens_and_follows_a_write_through_data(tmp_path, monkeypatch, device):
    """On a GPU nothing is patched, and the head has the least size that is screened."""
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "vocab_size": 65536}
    if device == "cpu":
        allow_tiny_cpu_heads(monkeypatch.setattr)
        sizes = {}
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("screens need Hopper")
    (tmp_path / "config.json").write_text(json.dumps(releases.CONFIGS["llama"] | sizes))
    ours = SpeculativeDecoder.from_pretrained(
        tmp_path,
        SpeculativeConfig(max_draft_len=3),
        dtype="bf16",
        device=device,
        load_format="dummy",
    )
    off = SpeculativeConfig(max_draft_len=3, draft_screen=None)
    plain = SpeculativeDecoder(ours.model, off, mtp_modules=ours.mtp_modules)

    with compile_passes.record() as report:
        first = ours.generate(PROMPTS, COUNT).tokens
    assert report.screens.keys() == {"int4"}
    assert any(key[0] == "step" for key in graphs_of(ours)) == (device == "cuda")
    [copy] = copies_of(ours)
    assert copy.bits == 4
    assert first == plain.generate(PROMPTS, COUNT).tokens

    hashes, weight, winner = copy.hashes.clone(), ours.model.lm_head.weight.data, first[0][0]
    weight[winner - 1] = 2 * weight[winner]
    second = ours.generate(PROMPTS, COUNT).tokens
    assert int((copy.hashes != hashes).sum()) == 1
    assert first != second == plain.generate(PROMPTS, COUNT).tokens
