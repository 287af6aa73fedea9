"""Reads and writes the parts of config.json that EAGLE and block drafters have in common."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mtp_ops.hf.families import family_of
from mtp_ops.runtime import checks

# The keys are the module's own names. A shape is empty where only the tensor's presence is known.
Shapes = Mapping[str, Sequence[int]]

ATTENTION = "layers.0.self_attn."
FULL, SLIDING = "full_attention", "sliding_attention"
SPECULATORS_KEY = "speculators_model_type"
SPECULATORS_BLOCKS = ("dflash", "dspark", "dflash2")
# The rest of a config may be the target's, and describe parts that the drafter lacks.
_LAYER_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
    "head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings",
    "original_max_position_embeddings",
)  # fmt: skip


def whole_number(name: str, value: object, least: int = 0) -> int:
    try:
        return checks.integer(name, value, least)
    except TypeError as error:  # The fault is a file's, not the caller's.
        raise ValueError(str(error)) from None


def mapping(settings: Mapping[str, Any], key: str, source: str) -> dict[str, Any]:
    if not isinstance(value := settings.get(key) or {}, dict):
        raise ValueError(f"{key} must be a mapping in {source}, got {value!r}")
    return value


def out_features(shapes: Shapes, name: str) -> int:
    return next(iter(shapes.get(name, ())), 0)


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Model Optimizer writes a null for every key that it has no value for."""
    return {key: value for key, value in settings.items() if value is not None}


def layer_settings(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    layers = without_nulls(mapping(settings, "transformer_layer_config", source) or settings)
    for key in ("hidden_size", "num_attention_heads"):
        if key not in layers:
            raise ValueError(f"{source} needs a config.json that gives the drafter's {key}")
        whole_number(f"{key} in {source}", layers[key], least=1)
    return layers


def check_speculators_kind(settings: Mapping[str, Any], source: str) -> None:
    known = ("eagle3", *SPECULATORS_BLOCKS)
    if (kind := settings.get(SPECULATORS_KEY)) not in (None, *known):
        raise ValueError(
            f"{source} is speculators' {kind!r}; only its {', '.join(map(repr, known))} are "
            f"supported"
        )


def count_layers(shapes: Shapes) -> int:
    return len({match[1] for name in shapes if (match := re.match(r"layers\.(\d+)\.", name))})


def layer_config(
    layers: Mapping[str, Any], shapes: Shapes, source: str, decided: Mapping[str, Any]
) -> PreTrainedConfig:
    """``decided`` has the model_type and the number of layers. Windows belong to the layout."""
    for mark, part in ((".kv_b_proj.", "latent attention"), (".experts.", "experts")):
        if any(mark in name for name in shapes):
            raise ValueError(
                f"the drafter in {source} has {part}; its layers must be like Llama's, "
                f"Mistral's, Qwen2's or Qwen3's"
            )
    heads = layers["num_attention_heads"]
    own = {key: layers[key] for key in _LAYER_KEYS if key in layers} | dict(decided)
    query_size = out_features(shapes, f"{ATTENTION}q_proj.weight") or own["hidden_size"]
    own.setdefault("head_dim", query_size // heads)
    head_dim = whole_number(f"head_dim in {source}", own["head_dim"], least=1)
    key_heads = out_features(shapes, f"{ATTENTION}k_proj.weight") // head_dim
    own.setdefault("num_key_value_heads", key_heads or heads)
    if heads % whole_number(f"num_key_value_heads in {source}", own["num_key_value_heads"], 1):
        raise ValueError(
            f"num_key_value_heads in {source} must divide its {heads} heads, got "
            f"{own['num_key_value_heads']}"
        )
    if "intermediate_size_mlp" in layers:  # Llama 4's intermediate_size is an expert's.
        own["intermediate_size"] = layers["intermediate_size_mlp"]
    own["rope_parameters"] = _rope_parameters(layers, head_dim, source)
    try:
        config = AutoConfig.for_model(**own)
    except Exception as error:  # transformers has error classes of its own.
        raise ValueError(f"config.json in {source} is not valid: {error}") from error
    if config.hidden_act not in ACT2FN:
        raise ValueError(f"hidden_act in {source} is unknown: {config.hidden_act!r}")
    family_of(config)
    return config


def sliding_layers(kinds: object, count: int) -> list[bool] | None:
    """Returns None unless these ``layer_types`` can be those of a drafter with so many layers."""
    if isinstance(kinds, list) and len(kinds) == count and all(k in (FULL, SLIDING) for k in kinds):
        return [kind == SLIDING for kind in kinds]
    return None


def window_settings(windows: Sequence[int | None]) -> dict[str, Any]:
    """Returns the entries of config.json that give each layer its window."""
    if len(sizes := set(filter(None, windows))) > 1:
        raise ValueError(f"config.json has one sliding_window, but the layers have {list(windows)}")
    return {
        "layer_types": [SLIDING if window else FULL for window in windows],
        "sliding_window": max(sizes, default=None),
        "use_sliding_window": bool(sizes),
    }


def _rope_parameters(layers: Mapping[str, Any], head_dim: int, source: str) -> dict[str, Any]:
    given = {key: layers[key] for key in ("rope_theta", "partial_rotary_factor") if key in layers}
    for key in ("rope_parameters", "rope_scaling"):
        part = without_nulls(mapping(layers, key, source))
        if "type" in part:
            part.setdefault("rope_type", part.pop("type"))
        given |= part
    if kinds := [key for key, value in given.items() if isinstance(value, dict)]:
        raise ValueError(
            f"rope_parameters in {source} differ by the kind of layer ({', '.join(kinds)}); "
            f"give the drafter's own"
        )
    # M-RoPE's three axes hold the same position in text, which makes it the plain rotation.
    rope = {key: value for key, value in given.items() if not key.startswith("mrope_")}
    if rope.get("rope_type", "mrope") == "mrope":
        rope["rope_type"] = "default"
    if rope["rope_type"] not in ("default", *ROPE_INIT_FUNCTIONS):
        raise ValueError(f"rope_type in {source} is unknown: {rope['rope_type']!r}")
    share = rope.get("partial_rotary_factor", 1)
    if (
        not isinstance(share, int | float)
        or not 2 <= head_dim * share <= head_dim
        or int(head_dim * share) % 2
    ):
        raise ValueError(
            f"partial_rotary_factor in {source} must rotate an even number of a head's "
            f"{head_dim} channels, got {share!r}"
        )
    return rope
