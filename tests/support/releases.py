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
    "v_head_dim": 32, "shared_expert_intermediate_size": 56, "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 8,
    # An indexer's head adds 0 for half of all keys. With so many, no two keys tie at a score of 0.
    "index_n_heads": 20, "index_head_dim": 24, "index_topk": 6,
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
_SPARSE = _DENSE | _ROUTED | _LATENT | _sizes("index_n_heads", "index_head_dim", "index_topk")
_UNUSED_WINDOW = {"sliding_window": 4, "max_window_layers": 1, "use_sliding_window": False}
_RECURRENT = _sizes(
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
    "linear_value_head_dim", linear_conv_kernel_dim=4, full_attention_interval=2, rms_norm_eps=1e-6,
    hidden_act="silu", mlp_only_layers=[], bos_token_id=None, eos_token_id=None,
)  # fmt: skip
_GATED_EXPERTS = _sizes(
    "moe_intermediate_size", "shared_expert_intermediate_size", "num_experts", "num_experts_per_tok"
)
_QWEN3_5 = _RECURRENT | {
    "layer_types": ["linear_attention", "full_attention"], "attn_output_gate": True,
    "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "dtype": "float32",
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 5000, "partial_rotary_factor": 0.5,
        "mrope_interleaved": True, "mrope_section": [2, 1, 1],
    },
}  # fmt: skip
_QWEN3_5_DENSE = _QWEN3_5 | _sizes("intermediate_size", model_type="qwen3_5_text")
_QWEN3_5_MOE = _QWEN3_5 | _GATED_EXPERTS | {"model_type": "qwen3_5_moe_text"}
_VISION = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "in_channels": 3,
    "num_position_embeddings": 4, "out_hidden_size": SIZES["hidden_size"], "patch_size": 2,
    "spatial_merge_size": 2, "temporal_patch_size": 2,
}  # fmt: skip
IMAGE_ID, VIDEO_ID = 92, 93


def _multimodal(text, **shared):
    marks = {"vision_start_token_id": 90, "vision_end_token_id": 91}
    ids = {"image_token_id": IMAGE_ID, "video_token_id": VIDEO_ID} | marks
    return {"text_config": text | shared, "vision_config": _VISION} | ids | shared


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
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE | _sizes(
        "head_dim", indexer_types=["full", "shared"], mlp_layer_types=["dense", "sparse"],
        indexer_rope_interleave=True, index_share_for_mtp_iteration=True,
    ),
    "qwen3_5": _multimodal(_QWEN3_5_DENSE, tie_word_embeddings=True),
    "qwen3_5_moe": _multimodal(_QWEN3_5_MOE) | {"tie_word_embeddings": False},
    "qwen3_5_text": _QWEN3_5_DENSE | {"tie_word_embeddings": False},
    "qwen3_5_moe_text": _QWEN3_5_MOE | {"tie_word_embeddings": True},
    "qwen3_next": _RECURRENT | _GATED_EXPERTS | _sizes(
        "intermediate_size", decoder_sparse_step=1, norm_topk_prob=True, partial_rotary_factor=0.5,
        rope_theta=5000, rope_scaling=None, tie_word_embeddings=False, torch_dtype="float32",
        use_sliding_window=False,
    ),
}  # fmt: skip
CONFIGS = {family: {"model_type": family} | settings for family, settings in CONFIGS.items()}


class MtpNames(NamedTuple):
    prefix: str
    enorm: str
    hnorm: str
    projection: str
    norm: str
    layer: str = ""


def text_of(config):
    """The text model's settings."""
    return config | config.get("text_config", {})


def trunk_prefix(config):
    return "model.language_model." if "text_config" in config else "model."


def is_hybrid(config):
    """These families also gate their attention, and their norms scale by 1 + w."""
    return "linear_key_head_dim" in text_of(config)


def mtp_names(config):
    if is_hybrid(config):
        parts = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        return MtpNames("mtp.", *parts, layer="layers.0.")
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
    if is_hybrid(c):
        shapes["q_proj.weight"] = (2 * heads * size, width)
    return shapes


def _indexer_shapes(c):
    width, heads, size = c["hidden_size"], c["index_n_heads"], c["index_head_dim"]
    return {
        "wq_b.weight": (heads * size, c["q_lora_rank"]),
        "wk.weight": (size, width),
        "k_norm.weight": (size,),
        "k_norm.bias": (size,),
        "weights_proj.weight": (heads, width),
    }


def _recurrence_shapes(c):
    width, heads = c["hidden_size"], c["linear_num_value_heads"]
    values = heads * c["linear_value_head_dim"]
    mixed = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
    if c["model_type"] == "qwen3_next":
        inputs = {"qkvz": mixed + values, "ba": 2 * heads}
    else:
        inputs = {"qkv": mixed, "z": values, "b": heads, "a": heads}
    return {f"in_proj_{name}.weight": (size, width) for name, size in inputs.items()} | {
        "conv1d.weight": (mixed, 1, c["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (c["linear_value_head_dim"],),
        "out_proj.weight": (width, values),
    }


def _vision_shapes(c):
    width, inner = c["hidden_size"], c["intermediate_size"]
    merged, patch = width * c["spatial_merge_size"] ** 2, c["patch_size"]
    block = {
        "attn.qkv": (3 * width, width), "attn.proj": (width, width), "norm1": (width,),
        "norm2": (width,), "mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner),
    }  # fmt: skip
    biased = {f"blocks.{i}.{n}": s for i in range(c["depth"]) for n, s in block.items()} | {
        "patch_embed.proj": (width, c["in_channels"], c["temporal_patch_size"], patch, patch),
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (c["out_hidden_size"], merged),
    }
    shapes = {"pos_embed.weight": (c["num_position_embeddings"], width)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {f"model.visual.{name}": shape for name, shape in shapes.items()}


def _mlp_shapes(c, index, fused):
    width = c["hidden_size"]

    def gated(prefix, inner):
        sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"{prefix}{name}_proj.weight": shape for name, shape in sizes.items()}

    experts = c.get("n_routed_experts") or c.get("num_experts")
    if not experts or (index == 0 and not is_hybrid(c)):
        return gated("", c["intermediate_size"])
    shapes = {"gate.weight": (experts, width)}
    if fused:
        shapes["experts.gate_up_proj"] = (experts, 2 * c["moe_intermediate_size"], width)
        shapes["experts.down_proj"] = (experts, width, c["moe_intermediate_size"])
    else:
        for expert in range(experts):
            shapes |= gated(f"experts.{expert}.", c["moe_intermediate_size"])
    if "shared_expert_intermediate_size" in c:
        shapes |= gated("shared_expert.", c["shared_expert_intermediate_size"])
        shapes["shared_expert_gate.weight"] = (1, width)
    if "n_shared_experts" in c:
        shapes |= gated("shared_experts.", c["moe_intermediate_size"])
        shapes["gate.e_score_correction_bias"] = (experts,)
    return shapes


def shapes_of(config, fused_mtp=False):
    """Of every tensor, by its released name. Qwen3.6 fuses its MTP experts, and Qwen3.5 not."""
    c, trunk = text_of(config), trunk_prefix(config)
    width, depth, names = c["hidden_size"], c["num_hidden_layers"], mtp_names(c)
    table = (c["vocab_size"], width)
    shapes = {f"{trunk}embed_tokens.weight": table, f"{trunk}norm.weight": (width,)}
    if "vision_config" in c:
        shapes |= _vision_shapes(c["vision_config"])
    if not c["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    layers = [*(f"{trunk}layers.{i}." for i in range(depth)), names.prefix + names.layer]
    for index, prefix in enumerate(layers):
        if index < depth and (index + 1) % c.get("full_attention_interval", 1):
            shapes |= {f"{prefix}linear_attn.{n}": s for n, s in _recurrence_shapes(c).items()}
        else:
            shapes |= {f"{prefix}self_attn.{n}": s for n, s in _attention_shapes(c).items()}
        if "index_topk" in c and c.get("indexer_types", [])[index : index + 1] != ["shared"]:
            shapes |= {f"{prefix}self_attn.indexer.{n}": s for n, s in _indexer_shapes(c).items()}
        fused = fused_mtp if index == depth else c["model_type"] == "qwen3_5_moe_text"
        shapes |= {f"{prefix}mlp.{n}": s for n, s in _mlp_shapes(c, index, fused).items()}
        shapes |= {f"{prefix}{n}_layernorm.weight": (width,) for n in ("input", "post_attention")}
    own = {names.enorm: (width,), names.hnorm: (width,), names.norm: (width,)}
    own[names.projection] = (width, 2 * width)
    if "n_routed_experts" in c:
        own |= {"embed_tokens": table, "shared_head.head": table}
    return shapes | {f"{names.prefix}{name}.weight": shape for name, shape in own.items()}


def _values(config, name, noise):
    # With these a state fades by a few hundredths a token, so a wrong one shows much later.
    if name.endswith(("A_log", "dt_bias")):
        return noise / 2 - 2
    if name.endswith("norm.weight") or "pre_fc_norm" in name:
        is_offset = is_hybrid(config) and "linear_attn" not in name
        return noise / 4 if is_offset else 1 + noise / 4
    return noise / noise.shape[-1] ** 0.5


def write(config, folder, fused_mtp=False, dtype=torch.float32):
    """In three shards. Returns the tensors."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in sorted(shapes_of(config, fused_mtp).items()):
        values = _values(config, name, torch.randn(shape, generator=generator))
        stays_fp32 = name.endswith(("A_log", "linear_attn.norm.weight"))
        tensors[name] = values if stays_fp32 else values.to(dtype)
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
def release(family, **changes):
    """The folder and its tensors. They are shared between tests, so not to be changed."""
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    return folder, write(CONFIGS[family] | changes, folder)


def names_in(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())
