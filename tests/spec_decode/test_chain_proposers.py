"""The drafts and the drafter's cache. A wrong drafter would still give right text."""

import pytest
import torch
from checkpoints import DEPTH, MTP, PROMPTS, VOCABULARY, WIDTH, checkpoint, edited, greedy, load
from eagles import NaiveDrafter
from engines import Script, cached_entries, next_drafts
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
@pytest.mark.many_cases
def test_drafts_and_cache_equal_those_rebuilt_from_scratch(device, family, modules):
    folder = checkpoint(family, modules)
    decoder = load(folder, device, DRAFTS)
    head = transformers_head(decoder.model)
    script = Script(decoder).follow(PROMPTS, greedy(folder, device, COUNT), wrong=0.25)
    stream, seen = decoder.stream(PROMPTS, COUNT), set()
    for _ in range(5):
        seen |= {len(new) for new in next(stream)}
        for row, (prompt, tokens) in enumerate(zip(PROMPTS, stream.result.tokens, strict=True)):
            drafts, caches = from_scratch(decoder.model, head, prompt + tokens, modules > 1)
            assert script.real_drafts[row].tolist() == drafts
            for index, entries in enumerate(caches):
                ours = cached_entries(decoder, row, index, len(entries[0]), of_proposer=True)
                torch.testing.assert_close(list(ours), entries, rtol=1e-4, atol=1e-4)
    assert {1, DRAFTS + 1} < seen


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "glm4_moe"])
@pytest.mark.compat
def test_first_drafts_are_mtp_models(device, family):
    decoder = load(checkpoint(family), device, 1)
    head = transformers_head(decoder.model)
    stream = decoder.stream(PROMPTS, COUNT)
    for _ in range(4):
        next(stream)
        ours = [next_drafts(decoder, row)[0] for row in range(3)]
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
        return list(zip(map(len, next(stream)), script.real_drafts.tolist(), strict=False))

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
