"""Tiny checkpoints in each family's released form, written without transformers or our loader."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

# No two sizes that could be confused are equal.
SIZES = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    "moe_intermediate_size": 24, "n_routed_experts": 4, "num_experts": 4, "num_experts_per_tok": 2,
    "q_lora_rank": 32, "kv_lora_rank": 40, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
    "v_head_dim": 32,
}  # fmt: skip


def _sizes(*names, **changes):
    return {name: SIZES[name] for name in names} | changes


_DENSE = _sizes(
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", rms_norm_eps=1e-5, rope_theta=5000, tie_word_embeddings=False,
    num_nextn_predict_layers=1, torch_dtype="float32", bos_token_id=None, eos_token_id=None,
    pad_token_id=None,
)  # fmt: skip
_ROUTED = _sizes(
    "moe_intermediate_size", "n_routed_experts", "num_experts_per_tok", n_shared_experts=1,
    n_group=1, topk_group=1, norm_topk_prob=True, routed_scaling_factor=1.8,
    first_k_dense_replace=1, topk_method="noaux_tc",
)  # fmt: skip
_LATENT = _sizes(
    "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim",
    num_key_value_heads=4, rope_scaling=None,
)  # fmt: skip
_UNUSED_WINDOW = {"sliding_window": 4, "max_window_layers": 1, "use_sliding_window": False}
CONFIGS = {
    "llama": _DENSE,
    "mistral": _DENSE | {"sliding_window": None},
    "qwen2": _DENSE | _UNUSED_WINDOW,
    "qwen3": _DENSE | _sizes("head_dim"),
    "qwen3_moe": _DENSE | _sizes(
        "head_dim", "moe_intermediate_size", "num_experts", "num_experts_per_tok",
        norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[0],
    ),
    "smollm3": _DENSE | {"no_rope_layers": [1, 0], "tie_word_embeddings": True},
    "mimo": _DENSE | _UNUSED_WINDOW | _sizes(
        "head_dim", attention_bias=True, use_mrope=False, architectures=["MiMoForCausalLM"],
        auto_map={"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"},
    ),
    "deepseek_v3": _DENSE | _ROUTED | _LATENT,
    "glm4_moe": _DENSE | _ROUTED | _sizes(
        "head_dim", attention_bias=True, use_qk_norm=True, partial_rotary_factor=0.5
    ),
    "glm4_moe_lite": _DENSE | _ROUTED | _LATENT | {"partial_rotary_factor": 1.0},
}  # fmt: skip
CONFIGS = {family: {"model_type": family} | settings for family, settings in CONFIGS.items()}


class MtpNames(NamedTuple):
    prefix: str
    enorm: str
    hnorm: str
    projection: str
    norm: str


def mtp_names(config):
    if config["model_type"] == "mimo":
        parts = "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"
        return MtpNames("model.mtp_layers.0.", *parts)
    prefix = f"model.layers.{config['num_hidden_layers']}."
    return MtpNames(prefix, "enorm", "hnorm", "eh_proj", "shared_head.norm")


def _attention_shapes(c):
    width, heads = c["hidden_size"], c["num_attention_heads"]
    if "kv_lora_rank" in c:
        plain, rotated, rank = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["kv_lora_rank"]
        return {
            "q_a_proj.weight": (c["q_lora_rank"], width),
            "q_a_layernorm.weight": (c["q_lora_rank"],),
            "q_b_proj.weight": (heads * (plain + rotated), c["q_lora_rank"]),
            "kv_a_proj_with_mqa.weight": (rank + rotated, width),
            "kv_a_layernorm.weight": (rank,),
            "kv_b_proj.weight": (heads * (plain + c["v_head_dim"]), rank),
            "o_proj.weight": (width, heads * c["v_head_dim"]),
        }
    size = c.get("head_dim", width // heads)
    shapes = {"o_proj.weight": (width, heads * size)}
    for name, count in zip("qkv", (heads, *[c["num_key_value_heads"]] * 2), strict=True):
        shapes[f"{name}_proj.weight"] = (count * size, width)
        if c.get("attention_bias") or c["model_type"] == "qwen2":
            shapes[f"{name}_proj.bias"] = (count * size,)
    if c.get("use_qk_norm") or c["model_type"].startswith("qwen3"):
        shapes |= {"q_norm.weight": (size,), "k_norm.weight": (size,)}
    return shapes


def _mlp_shapes(c, index):
    width = c["hidden_size"]

    def gated(prefix, inner):
        sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"{prefix}{name}_proj.weight": shape for name, shape in sizes.items()}

    experts = c.get("n_routed_experts") or c.get("num_experts")
    if not experts or index == 0:
        return gated("", c["intermediate_size"])
    shapes = {"gate.weight": (experts, width)}
    for expert in range(experts):
        shapes |= gated(f"experts.{expert}.", c["moe_intermediate_size"])
    if "n_shared_experts" in c:
        shapes |= gated("shared_experts.", c["moe_intermediate_size"])
        shapes["gate.e_score_correction_bias"] = (experts,)
    return shapes


def shapes_of(c):
    """Of every tensor, by its released name."""
    width, depth, names = c["hidden_size"], c["num_hidden_layers"], mtp_names(c)
    table = (c["vocab_size"], width)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    if not c["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for index, prefix in enumerate([*(f"model.layers.{i}." for i in range(depth)), names.prefix]):
        shapes |= {f"{prefix}self_attn.{n}": s for n, s in _attention_shapes(c).items()}
        shapes |= {f"{prefix}mlp.{n}": s for n, s in _mlp_shapes(c, index).items()}
        shapes |= {f"{prefix}{n}_layernorm.weight": (width,) for n in ("input", "post_attention")}
    own = {names.enorm: (width,), names.hnorm: (width,), names.norm: (width,)}
    own[names.projection] = (width, 2 * width)
    if "n_routed_experts" in c:
        own |= {"embed_tokens": table, "shared_head.head": table}
    return shapes | {f"{names.prefix}{name}.weight": shape for name, shape in own.items()}


def write(config, folder):
    """In three shards. Returns the tensors."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in sorted(shapes_of(config).items()):
        noise = torch.randn(shape, generator=generator)
        tensors[name] = 1 + noise / 4 if name.endswith("norm.weight") else noise / shape[-1] ** 0.5
    prefix = mtp_names(config).prefix
    copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
    for copy, original in copies.items():
        if f"{prefix}{copy}.weight" in tensors:
            tensors[f"{prefix}{copy}.weight"] = tensors[f"{original}.weight"].clone()

    files = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


_ROOT = tempfile.TemporaryDirectory()


@functools.cache
def release(family):
    """The folder and its tensors. They are shared between tests, so not to be changed."""
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    return folder, write(CONFIGS[family], folder)


def names_in(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())
