"""The drafts and the drafter's cache. A wrong drafter would still give right text."""

import pytest
import torch
from checkpoints import DEPTH, MTP, PROMPTS, WIDTH, Script, checkpoint, edited, greedy, load
from transformers import DynamicCache
from transformers.modeling_layers import MtpModel

COUNT, DRAFTS = 24, 3


def transformers_head(model):
    layers = range(DEPTH, DEPTH + model.config.num_mtp_layers)
    model._keys_to_ignore_on_load_unexpected = {rf"model\.layers\.{layer}\..*" for layer in layers}
    return MtpModel.from_pretrained(model).to(model.device).eval()


def run_layer(head, index, ids, hidden):
    """Over a whole sequence: the last row's state and token, and the layer's keys and values."""
    embeds, cache = head.embed_tokens(ids), DynamicCache()
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    state = head.layers[index](
        embeds, hidden, head.rotary_emb(embeds, positions), None, positions, cache
    )[:, -1:]
    stored = cache.layers[index]
    return state, head.shared_head(state).argmax(-1), (stored.keys, stored.values)


def from_scratch(model, head, text, vanilla):
    """The drafts that follow `text`, and for each module the entries that rest on no guess."""
    text = torch.tensor([text], device=model.device)
    ids, hidden = text[:, 1:], model.model(text[:, :-1]).last_hidden_state
    drafts, caches = [], []
    for depth in range(DRAFTS):
        state, token, entries = run_layer(
            head, depth % len(head.layers) if vanilla else 0, ids, hidden
        )
        drafts.append(int(token))
        if vanilla or depth == 0:
            caches.append(
                [part[0, :, : max(ids.shape[1] - depth, 0)].transpose(0, 1) for part in entries]
            )
        ids, hidden = (
            torch.cat(pair, 1)[:, int(vanilla) :] for pair in ((ids, token), (hidden, state))
        )
    return drafts, caches


@pytest.mark.parametrize("modules", [1, 2])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "glm4_moe"])
def test_drafts_and_cache_equal_those_rebuilt_from_scratch(device, family, modules):
    folder = checkpoint(family, modules)
    decoder = load(folder, device, DRAFTS)
    head = transformers_head(decoder.model)
    script = Script(decoder).follow(PROMPTS, greedy(folder, device, COUNT), wrong=0.25)
    cache = decoder._engine().passes.drafter.cache
    stream, seen = decoder.stream(PROMPTS, COUNT), set()
    for step in range(5):
        seen |= {len(new) for new in next(stream)}
        for row, (prompt, tokens) in enumerate(zip(PROMPTS, stream.result.tokens, strict=True)):
            drafts, caches = from_scratch(decoder.model, head, prompt + tokens, modules > 1)
            if step or row == 2:  # the prefill's last pack holds the last prompt alone
                assert script.real_drafts[row if step else 0].tolist() == drafts
            for index, entries in enumerate(caches):
                for ours, expected in zip(cache.layer(index, None), entries, strict=False):
                    own = ours[row * cache.capacity :][: len(expected)]
                    torch.testing.assert_close(own, expected, rtol=1e-4, atol=1e-4)
    assert {1, DRAFTS + 1} < seen


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "glm4_moe"])
@pytest.mark.compat
def test_first_drafts_are_mtp_models(device, family):
    decoder = load(checkpoint(family), device, 1)
    head = transformers_head(decoder.model)
    stream = decoder.stream(PROMPTS, COUNT)
    for _ in range(4):
        next(stream)
        ours = decoder._engine().rows(3).tokens[:, 1].tolist()
        for draft, prompt, tokens in zip(ours, PROMPTS, stream.result.tokens, strict=True):
            text = torch.tensor([prompt + tokens], device=device)
            ids, hidden = text[:, 1:], decoder.model.model(text[:, :-1]).last_hidden_state
            positions = torch.arange(1, text.shape[1], device=device)[None]
            assert draft == head(ids, hidden, torch.ones_like(ids), positions, None)[0].item()


MIMO_NAMES = {
    "enorm": "token_layernorm", "hnorm": "hidden_layernorm", "eh_proj": "input_proj",
    "shared_head.norm": "final_layernorm",
}  # fmt: skip


@pytest.mark.parametrize("layout", ["deepseek", "mimo"])
def test_the_order_of_the_concat(tmp_path, layout):
    def edit(tensors):
        tensors[MTP + "eh_proj.weight"] = torch.eye(WIDTH, 2 * WIDTH)
        for name in [name for name in tensors if name.startswith(MTP) and layout == "mimo"]:
            owner, _, leaf = name.removeprefix(MTP).rpartition(".")
            tensors[f"model.mtp_layers.0.{MIMO_NAMES.get(owner, owner)}.{leaf}"] = tensors.pop(name)

    [original] = load(checkpoint("qwen2")).mtp_modules
    [module] = load(edited(checkpoint("qwen2"), tmp_path, edit)).mtp_modules
    embeds, hidden = torch.randn(2, 3, WIDTH)
    first = original.stem.hnorm(hidden) if layout == "mimo" else original.stem.enorm(embeds)
    torch.testing.assert_close(module.stem(embeds, hidden), first)
