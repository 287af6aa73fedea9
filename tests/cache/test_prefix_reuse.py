"""A prefix that is reused gives the text and the drafts of one that is computed."""

import peft
import pytest
import torch
from checkpoints import PROMPTS, checkpoint, load, plain
from engines import PROPOSERS, Script

from mtp_ops import SpeculativeDecoder

COUNT = 12
LONG = PROMPTS[2] + PROMPTS[2][::-1]


def cached_tokens(decoder, fresh, prompts, count=COUNT):
    """The recorded trees hold every draft."""
    ours, expected = (each.generate(prompts, count, record_trees=True) for each in (decoder, fresh))
    assert ours == expected
    assert ours.stats.prompt_tokens == sum(map(len, prompts))
    assert expected.stats.cached_prompt_tokens == 0
    return ours.stats.cached_prompt_tokens, ours.tokens


@pytest.mark.parametrize(
    ("family", "proposer"), [*(("llama", name) for name in PROPOSERS), ("deepseek_v3", "chain")]
)
@pytest.mark.many_cases
def test_turns_system_prompts_and_samples(capturing, device, family, proposer):
    config = PROPOSERS[proposer]()
    decoder = capturing(checkpoint(family), **config)
    fresh = load(checkpoint(family), device, enable_prefix_caching=False, **config)
    cached, [reply] = cached_tokens(decoder, fresh, [LONG], 24)
    assert cached == 0
    assert cached_tokens(decoder, fresh, [[*LONG, *reply, 7, 8]])[0] == 64
    system = LONG[::-1][1:41]
    assert cached_tokens(decoder, fresh, [[*system, token] for token in (1, 2, 3)])[0] == 2 * 32
    assert cached_tokens(decoder, fresh, [LONG[5:]] * 4)[0] == 3 * 32


@pytest.mark.parametrize(("proposer", "lookahead"), [("none", 0), ("chain", 1), ("vanilla", 3)])
def test_a_drafters_block_also_depends_on_the_tokens_after_it(proposer, lookahead):
    config = PROPOSERS[proposer]()
    decoder = load(checkpoint("llama"), **config)
    fresh = load(checkpoint("llama"), enable_prefix_caching=False, **config)
    decoder.generate([LONG], 1)
    for shared in range(31, 37):
        expected = 32 if shared >= 32 + lookahead else 16
        assert cached_tokens(decoder, fresh, [[*LONG[:shared], 90 - shared]], 5)[0] == expected
    assert cached_tokens(decoder, fresh, [LONG[:32]], 5)[0] == 16


@pytest.mark.parametrize("vanilla", [False, True])
def test_a_reply_that_stops_within_its_accepted_drafts(capturing, device, vanilla):
    decoder = capturing(checkpoint("llama"), use_mtp_vanilla=vanilla)
    script = Script(decoder)
    fresh = load(checkpoint("llama"), device, use_mtp_vanilla=vanilla, enable_prefix_caching=False)
    for count in range(9, 15):
        prompt = [count, *PROMPTS[2]]
        text = plain(decoder.model, prompt, 20)
        script.follow([prompt], [text])
        assert decoder.generate([prompt], count).tokens == [text[:count]]
        turn = [*prompt, *text[:count], 50, 51]
        assert decoder.generate([turn], 1).tokens == [plain(decoder.model, turn, 1)]
        [[first, *_]] = fresh.generate([turn], 2, record_trees=True).trees
        assert script.real_drafts[0].tolist() == first.tokens[1:]


WRITES = {
    "in place": lambda decoder: decoder.model.model.layers[0].mlp.up_proj.weight.neg_(),
    "through .data": lambda decoder: decoder.model.model.layers[0].mlp.up_proj.weight.data.neg_(),
    "one value": lambda decoder: decoder.model.model.embed_tokens.weight.data[3, 7:8].add_(9),
    "a buffer": lambda decoder: decoder.model.model.rotary_emb.inv_freq.data.mul_(2),
    "the drafter": lambda decoder: decoder.mtp_modules[0].stem.eh_proj.weight.data.neg_(),
    "a setting": lambda decoder: setattr(decoder.model.model.layers[0].self_attn, "scaling", 3.0),
}


def twin_without_reuse(decoder, model=None):
    return SpeculativeDecoder(
        model or decoder.model, decoder.config, mtp_modules=decoder.mtp_modules, compile=False,
        enable_prefix_caching=False,
    )  # fmt: skip


@pytest.mark.parametrize("write", WRITES)
def test_nothing_outlives_a_change_of_the_model(device, write):
    decoder = load(checkpoint("llama"), device)
    fresh = twin_without_reuse(decoder)
    assert [cached_tokens(decoder, fresh, [LONG])[0] for _ in range(2)] == [0, 32]
    WRITES[write](decoder)
    assert [cached_tokens(decoder, fresh, [LONG])[0] for _ in range(2)] == [0, 32]


def test_nothing_outlives_a_change_of_adapter():
    plain_decoder = load(checkpoint("llama"))
    lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(plain_decoder.model, lora).eval()
    model.add_adapter("other", lora)
    decoder = SpeculativeDecoder(
        model, plain_decoder.config, mtp_modules=plain_decoder.mtp_modules, compile=False
    )
    fresh = twin_without_reuse(decoder, model)
    changes = [
        lambda: None,
        lambda: model.set_adapter("other"),
        model.base_model.disable_adapter_layers,
        model.base_model.enable_adapter_layers,
        lambda: decoder.model.model.layers[0].self_attn.k_proj.set_scale("other", 3),
        model.merge_adapter,
    ]
    for change in changes:
        change()
        assert [cached_tokens(decoder, fresh, [LONG])[0] for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("items", [6, 25, 100])
def test_a_stream_leaves_nothing_that_it_computed_under_other_weights(capturing, items):
    """The weights are back before it ends. Its second prompt starts in between."""
    decoder = capturing(checkpoint("llama"), max_batch_size=2)
    prompts = [LONG, [1], LONG[::-1][1:]]
    fresh, stream = twin_without_reuse(decoder), decoder.stream(prompts, [40, 3, 40])
    next(stream)
    WRITES["through .data"](decoder)
    for item in range(items):
        next(stream, None)
        if item == min(items - 1, 30):
            WRITES["through .data"](decoder)
    stream.close()
    for prompt, reply in zip(prompts, stream.result.tokens, strict=True):
        cached_tokens(decoder, fresh, [prompt + reply + [5]])


def test_a_prompt_that_waits_in_a_stream_reuses_nothing_from_before_a_write():
    decoder = load(checkpoint("llama"), max_batch_size=1)
    decoder.generate([LONG], 1)
    stream = decoder.stream([[1], LONG], [3, COUNT])
    next(stream)
    WRITES["through .data"](decoder)
    assert stream.finish().tokens[1] == plain(decoder.model, LONG, COUNT)


def test_a_streams_prompts_are_reused(capturing):
    decoder, prompts = capturing(checkpoint("llama"), max_batch_size=1), [LONG, LONG[3:]]
    list(decoder.stream(prompts, 5))
    assert cached_tokens(decoder, twin_without_reuse(decoder), prompts)[0] == 64


def test_nothing_outlives_a_forward_that_is_replaced_on_its_class(monkeypatch):
    decoder = load(checkpoint("llama"))
    decoder.generate([LONG], 1)
    monkeypatch.setattr(type(decoder.model.model.layers[0].mlp), "forward", lambda _, x: -x)
    assert decoder.generate([LONG], COUNT).tokens == [plain(decoder.model, LONG, COUNT)]


def test_a_model_with_a_hook_reuses_nothing():
    decoder, steering = load(checkpoint("llama")), torch.zeros(64)
    decoder.model.model.layers[0].register_forward_hook(lambda _, x, y: y + steering)
    for _ in range(2):
        assert decoder.generate([LONG], COUNT).tokens == [plain(decoder.model, LONG, COUNT)]
        assert decoder.last_stats.cached_prompt_tokens == 0
        steering.normal_()
