"""Tiny EAGLE checkpoints in the released layouts, and drafters' passes written out in full."""

import functools
import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from checkpoints import MTP, VOCABULARY, WIDTH, checkpoint
from safetensors.torch import load_file, save_file

HEADS, KV_HEADS, DRAFT_VOCABULARY, TAPS = 2, 1, 40, [0, 1, 2]
LAYERS = {
    "model_type": "llama", "hidden_size": WIDTH, "intermediate_size": 48, "vocab_size": VOCABULARY,
    "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "num_hidden_layers": 1,
    "rms_norm_eps": 0.01, "rope_theta": 50.0, "max_position_embeddings": 8,
}  # fmt: skip
_ROOT = tempfile.TemporaryDirectory()


def layer_shapes(prefix, width, inputs, extras, head_size=None):
    head_size = head_size or width // HEADS
    query, kv = HEADS * head_size, KV_HEADS * head_size
    shapes = {
        "self_attn.q_proj": (query, inputs), "self_attn.k_proj": (kv, inputs),
        "self_attn.v_proj": (kv, inputs), "self_attn.o_proj": (width, query),
        "mlp.gate_proj": (48, width), "mlp.up_proj": (48, width), "mlp.down_proj": (width, 48),
        "input_layernorm": (width,), "post_attention_layernorm": (width,),
    }  # fmt: skip
    if "qk_norm" in extras:
        shapes |= {f"self_attn.{part}_norm": (head_size,) for part in "qk"}
    biased = {name: shape for name, shape in shapes.items() if name.rpartition(".")[2] in extras}
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()} | {
        f"{prefix}{name}.bias": shape[:1] for name, shape in biased.items()
    }


def random_tensors(shapes, seed):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in sorted(shapes.items()):
        noise = torch.randn(shape, generator=generator)
        tensors[name] = 1 + noise / 4 if "norm" in name else noise * shape[-1] ** -0.5
    return tensors, generator


@functools.cache
def eagle(version, layers=1, width=WIDTH, own_embedding=False, extras=(), **switches):
    """Shared between tests, so not to be changed: see `edited`.

    `extras` names projections with a bias, "qk_norm", and EAGLE-1's "first_norm" and "last_norm".
    """
    config = LAYERS | {"num_hidden_layers": layers, "hidden_size": width} | switches
    shapes = {"embed_tokens.weight": (VOCABULARY, width)} if own_embedding else {}
    for index in range(1, layers):
        shapes |= layer_shapes(f"layers.{index}.", width, width, extras)
    if version == 1:
        shapes |= layer_shapes("layers.0.", width, width, extras)
        shapes |= {"fc.weight": (width, 2 * width), "fc.bias": (width,)}
        if "first_norm" not in extras:
            del shapes["layers.0.input_layernorm.weight"]
        if "last_norm" in extras:
            shapes["norm.weight"] = (width,)
    else:
        shapes |= layer_shapes("midlayer.", width, 2 * width, extras) | {
            "midlayer.hidden_norm.weight": (width,), "norm.weight": (width,),
            "fc.weight": (width, 3 * WIDTH), "lm_head.weight": (DRAFT_VOCABULARY, width),
        }  # fmt: skip
        if switches.get("norm_before_fc"):
            shapes["input_norm.weight"] = (3 * WIDTH,)
        if switches.get("fc_norm"):
            shapes |= {f"fc_norm.{index}.weight": (WIDTH,) for index in range(3)}
        config |= {"eagle_aux_hidden_state_layer_ids": TAPS, "target_hidden_size": WIDTH}
        if switches.get("use_aux_hidden_state") is False:
            del shapes["fc.weight"]
    tensors, generator = random_tensors(shapes, version)
    if version == 3:
        ids = torch.randperm(VOCABULARY, generator=generator)[:DRAFT_VOCABULARY].sort().values
        tensors["d2t"] = ids - torch.arange(DRAFT_VOCABULARY)
        tensors["t2d"] = torch.zeros(VOCABULARY, dtype=torch.bool).index_fill(0, ids, True)
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def inputs_of_layers(model, text):
    """Each layer's `[T, H]`, and then the last one's output."""
    trunk, inputs = model.get_decoder(), []
    hooks = [
        part.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
        for part in [*trunk.layers, trunk.norm]
    ]
    trunk(torch.tensor([text], device=model.device))
    for hook in hooks:
        hook.remove()
    return inputs


class NaiveDrafter:
    """With no cache and no tree: each node is a sequence of its own. Without a folder, MTP.

    `windows` has an entry for each layer that slides, by its index.
    """

    def __init__(self, model, folder=None, windows=None):
        self.model, self.is_mtp = model, folder is None
        self.windows = {f"layers.{index}.": size for index, size in (windows or {}).items()}
        folder = folder or checkpoint("llama")
        self.config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors", str(model.device))
        self.tensors = {
            name.replace("midlayer.", "layers.0.").replace(MTP, "layers.0."): tensor
            for name, tensor in stored.items()
        }
        self.is_third = "d2t" in stored

    def children(self, text, drafts):
        """The log-probability of each token after `text` and then `drafts`, best first."""
        outputs = self._target_states(text[:-1])
        ids = text[1:]
        for draft in [*drafts, None]:
            state, logits = self._run(torch.tensor(ids, device=outputs.device), outputs)
            outputs, ids = torch.cat([outputs, state[None]]), [*ids, draft]
        logprobs, rows = logits.log_softmax(0).sort(descending=True)
        tokens = rows + self.tensors["d2t"][rows] if self.is_third else rows
        return list(zip(logprobs.tolist(), tokens.tolist(), strict=True))

    def _target_states(self, text):
        inputs = inputs_of_layers(self.model, text)
        if not self.is_third or self.config.get("use_aux_hidden_state") is False:
            return self.model.model.norm(inputs[-1])
        taps = [inputs[i] for i in TAPS]
        if self.config.get("fc_norm"):
            taps = [self._norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        joined = torch.cat(taps, 1)
        return self._linear(
            "fc", self._norm("input_norm", joined) if self.config.get("norm_before_fc") else joined
        )

    def _linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, name, x):
        return F.rms_norm(
            x, x.shape[-1:], self.tensors[f"{name}.weight"], self.config["rms_norm_eps"]
        )

    def _norm_if_any(self, name, x):
        return self._norm(name, x) if f"{name}.weight" in self.tensors else x

    def _run(self, ids, states):
        embeds = self.tensors.get("embed_tokens.weight", self.model.model.embed_tokens.weight)[ids]
        if self.is_mtp:
            halves = self._norm("layers.0.enorm", embeds), self._norm("layers.0.hnorm", states)
            x = self._linear("layers.0.eh_proj", torch.cat(halves, 1))
            x = self._layer("layers.0.", x, self._norm("layers.0.input_layernorm", x))
            x = self._norm("layers.0.shared_head.norm", x)[-1]
            return x, self.model.lm_head(x)
        if self.is_third:
            normed = self._norm("layers.0.hidden_norm", states)
            joined = torch.cat([self._norm("layers.0.input_layernorm", embeds), normed], 1)
            x = self._layer(
                "layers.0.", normed if self.config.get("norm_before_residual") else states, joined
            )
        else:
            x = self._linear("fc", torch.cat([embeds, states], 1))
            x = self._layer("layers.0.", x, self._norm_if_any("layers.0.input_layernorm", x))
        for index in range(1, self.config["num_hidden_layers"]):
            x = self._layer(f"layers.{index}.", x, self._norm(f"layers.{index}.input_layernorm", x))
        if not self.is_third:
            return x[-1], self.model.lm_head(self._norm_if_any("norm", x[-1]))
        normed = self._norm("norm", x[-1])
        return normed if self.config.get("norm_output") else x[-1], self._linear("lm_head", normed)

    def _layer(self, prefix, residual, x):
        size = residual.shape[1] // self.config["num_attention_heads"]
        theta = self.config.get("rope_parameters", self.config)["rope_theta"]
        turning = int(size * self.config.get("partial_rotary_factor", 1))
        steps = torch.arange(0, turning, 2, device=x.device) / turning
        turns = torch.exp(1j * torch.arange(len(x), device=x.device)[:, None] * theta**-steps)

        def heads(name, rotated):
            each = self._linear(f"{prefix}self_attn.{name}_proj", x).unflatten(1, (-1, size))
            each = self._norm_if_any(f"{prefix}self_attn.{name}_norm", each).transpose(0, 1)
            turned = torch.complex(*each[..., :turning].chunk(2, -1)) * turns
            parts = [turned.real, turned.imag, each[..., turning:]]
            return (torch.cat(parts, -1) if rotated else each)[None]

        seen = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).tril()
        seen = seen.triu(1 - self.windows.get(prefix, len(x)))
        attended = F.scaled_dot_product_attention(
            heads("q", True), heads("k", True), heads("v", False), seen, enable_gqa=True
        )
        x = residual + self._linear(
            f"{prefix}self_attn.o_proj", attended[0].transpose(0, 1).flatten(1)
        )
        normed = self._norm(f"{prefix}post_attention_layernorm", x)
        gate, up = (self._linear(f"{prefix}mlp.{name}_proj", normed) for name in ("gate", "up"))
        return x + self._linear(f"{prefix}mlp.down_proj", F.silu(gate) * up)
