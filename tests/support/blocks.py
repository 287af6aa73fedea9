"""Tiny block drafters in the released layouts, and their pass written out in full."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from checkpoints import PROMPTS, VOCABULARY, WIDTH, plain
from eagles import DRAFT_VOCABULARY, inputs_of_layers, layer_shapes, random_tensors
from safetensors.torch import load_file, save_file

VARIANTS, LAYOUTS = ("dflash", "dspark", "dflash2"), ("z-lab", "deepspec", "speculators")
BLOCK, MASK, RANK, TOP_K, KERNEL, GROUP, THETA, EPS = 5, 93, 12, 6, 3, 8, 50.0, 0.01
SECOND = {
    "conv_kernel_size": KERNEL, "conv_group_size": GROUP, "selector_rank": RANK,
    "selector_top_k": TOP_K,
}  # fmt: skip
# They begin below and above a small window, and the last takes four chunks of a prefill.
UNEQUAL_PROMPTS = [PROMPTS[1], PROMPTS[2][:12], (PROMPTS[2] * 3)[:59]]
_ROOT = tempfile.TemporaryDirectory()
_MEANINGS = {}


class Meaning(NamedTuple):
    """What a drafter computes, apart from how a layout says it."""

    variant: str
    shifted: bool
    block_size: int = BLOCK
    taps: tuple = (1, 2)  # as inputs of layers
    windows: tuple = (None, None)  # It has so many layers.
    causal: bool | None = None  # With None, the sliding layers are.
    reduced: bool = False  # It has a smaller head, and a d2t.
    own_tables: bool = False  # It has an embedding and a head that are not the model's.
    bias: bool = False
    head_dim: int = 24


def _shapes(meaning):
    rows = DRAFT_VOCABULARY if meaning.reduced else VOCABULARY
    shapes = {"fc.weight": (WIDTH, len(meaning.taps) * WIDTH)}
    shapes |= {"hidden_norm.weight": (WIDTH,), "norm.weight": (WIDTH,)}
    extras = ("qk_norm", *(f"{part}_proj" for part in "qkvo" if meaning.bias))
    for index in range(len(meaning.windows)):
        shapes |= layer_shapes(f"layers.{index}.", WIDTH, WIDTH, extras, meaning.head_dim)
        for part in ("attention", "mlp") if meaning.variant == "dflash2" else ():
            name = f"layers.{index}.{part}_conv"
            shapes[f"{name}.base_kernel"] = (2, KERNEL, WIDTH)
            shapes[f"{name}.kernel_projection.weight"] = (2 * KERNEL * WIDTH // GROUP, WIDTH)
    if meaning.own_tables:
        shapes["embed_tokens.weight"] = (VOCABULARY, WIDTH)
    if meaning.own_tables or meaning.reduced:
        shapes["lm_head.weight"] = (rows, WIDTH)
    if meaning.variant == "dspark":
        shapes["markov_head.markov_w1.weight"] = (VOCABULARY, RANK)
        shapes["markov_head.markov_w2.weight"] = (rows, RANK)
        shapes["confidence_head.proj.weight"] = (1, WIDTH + RANK)
        shapes["confidence_head.proj.bias"] = (1,)
    if meaning.variant == "dflash2":
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, WIDTH)
        for role in ("predecessor", "successor"):
            shapes[f"candidate_selector.{role}_codebook"] = (VOCABULARY, RANK)
    return shapes


def block_tensors(shapes):
    """The heads' tables are large, so that a draft depends on the one before it."""
    tensors, generator = random_tensors(shapes, seed=5)
    for name, tensor in tensors.items():
        tensor *= 3 if "markov_w1" in name or "codebook" in name else 1
        tensor /= 3 if "kernel_projection" in name else 1
    if len(tensors.get("lm_head.weight", ())) == DRAFT_VOCABULARY:
        ids = torch.randperm(VOCABULARY, generator=generator)[:DRAFT_VOCABULARY].sort().values
        tensors["d2t"] = ids - torch.arange(DRAFT_VOCABULARY)
        tensors["t2d"] = torch.zeros(VOCABULARY, dtype=torch.bool).index_fill(0, ids, True)
    return tensors


def layer_settings(meaning):
    window = max(filter(None, meaning.windows), default=None)
    return {
        "model_type": "qwen3", "hidden_size": WIDTH, "intermediate_size": 48,
        "vocab_size": VOCABULARY, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": meaning.head_dim, "num_hidden_layers": len(meaning.windows),
        "rms_norm_eps": EPS, "rope_theta": THETA, "attention_bias": meaning.bias,
        "layer_types": [f"{'sliding' if each else 'full'}_attention" for each in meaning.windows],
        "sliding_window": window, "use_sliding_window": bool(window),
    }  # fmt: skip


def block_config(meaning, layout):
    variant, outputs = meaning.variant, [tap - 1 for tap in meaning.taps]
    own = {"mask_token_id": MASK} | (SECOND if variant == "dflash2" else {})
    if variant == "dspark":
        own |= {"markov_rank": RANK, "markov_head_type": "vanilla"}
    config = {"block_size": meaning.block_size}
    if meaning.reduced or layout == "speculators":
        config["draft_vocab_size"] = DRAFT_VOCABULARY if meaning.reduced else VOCABULARY
    if layout == "speculators":
        return config | own | {
            "speculators_model_type": variant, "transformer_layer_config": layer_settings(meaning),
            "aux_hidden_state_layer_ids": list(meaning.taps), "sample_from_anchor": meaning.shifted,
            "sliding_window_non_causal": meaning.causal is False,
        }  # fmt: skip
    config |= layer_settings(meaning)
    if meaning.causal is not None:
        config["is_causal"] = meaning.causal
    own["target_layer_ids"] = outputs
    if meaning.shifted != (layout == "deepspec") or (layout, variant) == ("z-lab", "dspark"):
        own["sample_from_anchor"] = meaning.shifted
    if layout == "deepspec":
        return config | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0} | own
    architecture = "DFlash2DraftModel" if variant == "dflash2" else "DFlashDraftModel"
    return config | {"architectures": [architecture], "dflash_config": own}


@functools.cache
def block_drafter(variant="dflash", layout=None, **settings):
    """For `checkpoint("llama")`. Shared between tests, so not to be changed: see `edited`.

    `settings` are the fields of `Meaning`. By default a variant has its authors' layout. A block
    has 4 drafts, or 5 if it is shifted, as DSpark's and all of DeepSpec's are.
    """
    layout = layout or ("deepspec" if variant == "dspark" else "z-lab")
    shifted = variant == "dspark" or layout == "deepspec"
    meaning = Meaning(variant, **{"shifted": shifted} | settings)
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    save_file(block_tensors(_shapes(meaning)), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(block_config(meaning, layout)))
    _MEANINGS[folder] = meaning
    return folder


def drafts_in(folder):
    meaning = _MEANINGS[folder]
    return meaning.block_size - (not meaning.shifted)


class NaiveBlock:
    """Drafts with no cache, as the `block_drafter` in `folder` is meant to. It reads no config."""

    def __init__(self, model, folder):
        self.model, self.meaning = model, _MEANINGS[folder]
        self.tensors = load_file(folder / "model.safetensors", str(model.device))

    def __call__(self, text, noise=None):
        """`noise(place)` gives what is added to each token's score for that place of the text."""
        drafts = [text[-1]]
        for row in self.rows(text):
            scores = self.scores(row, drafts[-1])
            if noise is not None:
                scores += noise(len(text) + len(drafts) - 1)
            drafts.append(int(scores.argmax()))
        return drafts[1:]

    def rows(self, text):
        """The states after the norm, for each draft."""
        meaning, device = self.meaning, self.model.device
        inputs = inputs_of_layers(self.model, text[:-1])
        context = torch.cat([inputs[tap] for tap in meaning.taps], 1)
        context = self._norm("hidden_norm", self._linear("fc", context))
        table = self.tensors.get("embed_tokens.weight", self.model.get_input_embeddings().weight)
        x = table[[text[-1], *[MASK] * (meaning.block_size - 1)]]
        positions = torch.arange(len(context) + len(x), device=device)
        behind = positions[len(context) :, None] - positions
        for index, window in enumerate(meaning.windows):
            is_causal = bool(window) if meaning.causal is None else meaning.causal
            seen = (behind.abs() < (window or len(positions))) & ((behind >= 0) | (not is_causal))
            name = f"layers.{index}"
            attend = functools.partial(self._attend, f"{name}.self_attn", context, seen)
            normed = self._norm(f"{name}.input_layernorm", x)
            x = x + self._wrapped(f"{name}.attention_conv", attend, normed)
            normed = self._norm(f"{name}.post_attention_layernorm", x)
            x = x + self._wrapped(f"{name}.mlp_conv", functools.partial(self._mlp, name), normed)
        return self._norm("norm", x)[not meaning.shifted :]

    def scores(self, row, previous):
        """For each of the model's tokens. Those that cannot be drafted get minus infinity."""
        tensors = self.tensors
        logits = tensors.get("lm_head.weight", self.model.lm_head.weight) @ row
        if self.meaning.variant == "dspark":
            before = tensors["markov_head.markov_w1.weight"][previous]
            logits += self._linear("markov_head.markov_w2", before)
        scores = logits.new_full([VOCABULARY], -torch.inf)
        scores[tensors.get("t2d", slice(None))] = logits
        if self.meaning.variant == "dflash2":
            query = self._linear("candidate_selector.hidden_projection", row)
            query *= tensors["candidate_selector.predecessor_codebook"][previous]
            scores[scores < scores.topk(TOP_K).values[-1]] = -torch.inf
            scores += tensors["candidate_selector.successor_codebook"] @ query
        return scores

    def _linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], EPS)

    def _mlp(self, name, x):
        gate, up = (self._linear(f"{name}.mlp.{part}_proj", x) for part in ("gate", "up"))
        return self._linear(f"{name}.mlp.down_proj", F.silu(gate) * up)

    def _attend(self, name, context, seen, x):
        size, both = self.meaning.head_dim, torch.cat([context, x])
        steps = torch.arange(0, size, 2, device=x.device) / size
        turns = torch.exp(1j * torch.arange(len(both), device=x.device)[:, None] * THETA**-steps)

        def heads(part):
            each = self._linear(f"{name}.{part}_proj", both).unflatten(1, (-1, size))
            if part == "v":
                return each.transpose(0, 1)
            each = self._norm(f"{name}.{part}_norm", each).transpose(0, 1)
            turned = torch.complex(*each.chunk(2, -1)) * turns
            return torch.cat([turned.real, turned.imag], -1)

        scores = heads("q")[:, len(context) :] @ heads("k").mT / size**0.5
        attended = scores.where(seen, -torch.inf).softmax(-1) @ heads("v")
        return self._linear(f"{name}.o_proj", attended.transpose(0, 1).flatten(1))

    def _wrapped(self, name, sublayer, x):
        if self.meaning.variant != "dflash2":
            return sublayer(x)
        changes = self._linear(f"{name}.kernel_projection", x).view(len(x), 2, KERNEL, -1)
        kernels = self.tensors[f"{name}.base_kernel"] + changes.repeat_interleave(GROUP, -1)

        def convolved(side, y):
            return torch.stack([
                sum(kernels[i, side, lag] * y[i - lag] for lag in range(min(i + 1, KERNEL)))
                for i in range(len(y))
            ])  # fmt: skip

        return convolved(1, sublayer(convolved(0, x)))


def drafts_by_step(decoder, prompts=UNEQUAL_PROMPTS):
    """Yields each text so far with the drafter's drafts for it, after the prefill and each step.

    Scripted drafts take their place, so that every number of them is accepted in some step.
    """
    from engines import Script  # It lists block drafters among its proposers.

    depth, script = decoder.config.max_draft_len, Script(decoder)
    steps = max(-(-(depth + 1) // len(prompts)), 3)
    count = (steps + 1) * (depth + 1) + 1
    replies = [plain(decoder.model, prompt, count) for prompt in prompts]
    # Each place that is spoilt ends a step.
    spoilt = [list(reply) for reply in replies]
    for row, reply in enumerate(spoilt):
        place = 0
        for step in range(steps):
            place += (step * len(prompts) + row) % (depth + 1) + 1
            reply[place] = (reply[place] + 1) % VOCABULARY
    script.follow(prompts, spoilt)
    stream, counts = decoder.stream(prompts, count), set()
    for _ in range(steps + 1):
        counts |= set(map(len, next(stream)))
        for row, (prompt, tokens) in enumerate(zip(prompts, stream.result.tokens, strict=True)):
            assert tokens == replies[row][: len(tokens)]
            yield prompt + tokens, script.real_drafts[row].tolist()
    stream.close()
    assert counts == set(range(1, depth + 2))
