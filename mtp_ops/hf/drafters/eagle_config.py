"""Reads an EAGLE drafter's layout. Tensors decide it, and config.json gives what they cannot show.

Exporters copy labels from the target, nest them, or rename them, so a label proves little.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.drafters.eagle_module import EagleLayout
from mtp_ops.hf.families import family_of
from mtp_ops.runtime import checks

# The keys are the module's own names. A shape is empty where only the tensor's presence is known.
Shapes = Mapping[str, Sequence[int]]

EAGLE3_MARK = "layers.0.hidden_norm.weight"
_ATTENTION = "layers.0.self_attn."
_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
# The rest of a config may be the target's, and describe parts that the drafter lacks.
_LAYER_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
    "head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings",
    "original_max_position_embeddings", "is_causal", "sliding_window", "use_sliding_window",
    "max_window_layers",
)  # fmt: skip
_ATTENTION_LAYERS = ("full_attention", "sliding_attention")


def read_layout(
    settings: Mapping[str, Any],
    shapes: Shapes,
    source: str,
    target: PreTrainedConfig,
    config: SpeculativeConfig,
) -> EagleLayout:
    """Raises ValueError, with the cause, for a drafter that is faulty or does not fit."""
    is_third = EAGLE3_MARK in shapes
    if not is_third and (config.decoding_type == "Eagle3" or config.eagle3_layers_to_capture):
        raise ValueError(f"the config asks for EAGLE-3, but {source} holds EAGLE-1 or 2")
    if (kind := settings.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"{source} is speculators' {kind!r}; only its 'eagle3' is supported")
    if "d2t" in shapes and "lm_head.weight" not in shapes:
        raise ValueError(f"{source} has a d2t, but its lm_head.weight is missing")
    nested = _mapping(settings, "eagle_config", source)
    layers = _layer_config(_layer_settings(settings, source), shapes, source)
    aux_layers: tuple[int, ...] = ()
    if is_third:
        aux_layers = _aux_layers(settings, nested, shapes, target.num_hidden_layers, config)
    target_hidden_size = settings.get("target_hidden_size") or layers.hidden_size

    def says(*keys: str) -> bool:
        return any(settings.get(key) or nested.get(key) for key in keys)

    layout = EagleLayout(
        layers,
        _whole_number(f"target_hidden_size in {source}", target_hidden_size),
        aux_layers,
        (_out_features(shapes, "lm_head.weight") or 1) if "lm_head.weight" in shapes else None,
        has_embedding="embed_tokens.weight" in shapes,
        has_d2t="d2t" in shapes,
        without_fc=is_third and not aux_layers,
        fc_bias="fc.bias" in shapes,
        has_first_norm=not is_third and "layers.0.input_layernorm.weight" in shapes,
        has_last_norm=not is_third and "norm.weight" in shapes,
        norm_before_residual=is_third and says("norm_before_residual"),
        norm_before_fc=bool(aux_layers) and "input_norm.weight" in shapes,
        fc_norm=bool(aux_layers) and any(name.startswith("fc_norm.") for name in shapes),
        norm_output=says("norm_output", "return_hidden_post_norm"),
    )
    layout.check_fits(target, source)
    return layout


def implied_shapes(
    settings: Mapping[str, Any], source: str, target: PreTrainedConfig, config: SpeculativeConfig
) -> Shapes:
    """Returns the tensors that decide a layout, as far as config.json foretells them."""
    layers, nested = _layer_settings(settings, source), _mapping(settings, "eagle_config", source)
    labels = nested | _without_nulls(settings)
    is_third = bool(
        config.decoding_type == "Eagle3"
        or "eagle3"
        in f"{labels.get('architectures')} {labels.get('speculators_model_type')}".lower()
        or _named_aux_layers(settings, nested, config)
        or (labels.get("draft_vocab_size") and "eagle_config" not in settings)
    )
    has_fc = not is_third or labels.get("use_aux_hidden_state") is not False
    is_narrow = layers["hidden_size"] != target.hidden_size
    draft_vocab_size = labels.get("draft_vocab_size") or (target.vocab_size if is_narrow else 0)
    biased = layers.get("attention_bias")
    present = {
        EAGLE3_MARK: is_third,
        "fc.weight": has_fc,
        "fc.bias": has_fc and labels.get("bias"),
        "input_norm.weight": labels.get("norm_before_fc"),
        "fc_norm.0.weight": labels.get("fc_norm") or labels.get("use_aux_norm"),
        "layers.0.input_layernorm.weight": labels.get("use_input_layernorm_in_first_layer"),
        "norm.weight": labels.get("use_last_layernorm"),
        "embed_tokens.weight": is_narrow,
        "d2t": draft_vocab_size and draft_vocab_size != target.vocab_size,
        f"{_ATTENTION}q_norm.weight": layers.get("model_type") == "qwen3",
        f"{_ATTENTION}q_proj.bias": biased or layers.get("model_type") == "qwen2",
        f"{_ATTENTION}o_proj.bias": biased,
        "layers.0.mlp.up_proj.bias": layers.get("mlp_bias"),
    }
    count = _whole_number(f"num_hidden_layers in {source}", layers.get("num_hidden_layers", 1), 1)
    shapes: dict[str, Sequence[int]] = {name: () for name, there in present.items() if there}
    shapes |= {f"layers.{index}.post_attention_layernorm.weight": () for index in range(count)}
    if draft_vocab_size:
        shapes["lm_head.weight"] = [
            _whole_number(f"draft_vocab_size in {source}", draft_vocab_size, 1)
        ]
    return shapes


def settings_of(layout: EagleLayout) -> dict[str, Any]:
    """Returns a config.json that gives this layout again."""
    settings = layout.config.to_diff_dict() | {
        "architectures": ["LlamaForCausalLMEagle3" if layout.is_third else "LlamaForCausalLMEagle"],
        "target_hidden_size": layout.target_hidden_size,
        "draft_vocab_size": layout.head_rows,
        "bias": layout.fc_bias,
        "eagle_config": {
            "use_aux_hidden_state": bool(layout.aux_layers),
            "use_input_layernorm_in_first_layer": layout.is_third or layout.has_first_norm,
            "use_last_layernorm": layout.is_third or layout.has_last_norm,
        },
    }
    for name in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"):
        settings[name] = getattr(layout, name)
    return settings | ({_AUX_LAYERS_KEY: list(layout.aux_layers)} if layout.aux_layers else {})


def _whole_number(name: str, value: object, least: int = 0) -> int:
    try:
        return checks.integer(name, value, least)
    except TypeError as error:  # The fault is a file's, not the caller's.
        raise ValueError(str(error)) from None


def _mapping(settings: Mapping[str, Any], key: str, source: str) -> dict[str, Any]:
    if not isinstance(value := settings.get(key) or {}, dict):
        raise ValueError(f"{key} must be a mapping in {source}, got {value!r}")
    return value


def _out_features(shapes: Shapes, name: str) -> int:
    return next(iter(shapes.get(name, ())), 0)


def _without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Model Optimizer writes a null for every key that it has no value for."""
    return {key: value for key, value in settings.items() if value is not None}


def _layer_settings(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    layers = _without_nulls(_mapping(settings, "transformer_layer_config", source) or settings)
    for key in ("hidden_size", "num_attention_heads"):
        if key not in layers:
            raise ValueError(f"{source} needs a config.json that gives the drafter's {key}")
        _whole_number(f"{key} in {source}", layers[key], least=1)
    return layers


def _layer_class(layers: Mapping[str, Any], shapes: Shapes, source: str) -> dict[str, Any]:
    """Picks the model_type whose layers have these tensors. They all compute alike otherwise."""
    for mark, part in ((".kv_b_proj.", "latent attention"), (".experts.", "experts")):
        if any(mark in name for name in shapes):
            raise ValueError(
                f"the drafter in {source} has {part}; its layers must be like Llama's, "
                f"Mistral's, Qwen2's or Qwen3's"
            )
    biased = f"{_ATTENTION}o_proj.bias" in shapes
    if f"{_ATTENTION}q_norm.weight" in shapes:
        return {"model_type": "qwen3", "attention_bias": biased}
    if f"{_ATTENTION}q_proj.bias" in shapes and not biased:
        return {"model_type": "qwen2"}
    if layers["hidden_size"] % layers["num_attention_heads"]:  # Llama's config refuses this.
        return {"model_type": "mistral", "sliding_window": layers.get("sliding_window")}
    mlp_bias = "layers.0.mlp.up_proj.bias" in shapes
    return {"model_type": "llama", "attention_bias": biased, "mlp_bias": mlp_bias}


def _layer_config(layers: Mapping[str, Any], shapes: Shapes, source: str) -> PreTrainedConfig:
    count = len({match[1] for name in shapes if (match := re.match(r"layers\.(\d+)\.", name))})
    heads = layers["num_attention_heads"]
    own = {key: layers[key] for key in _LAYER_KEYS if key in layers}
    own |= _layer_class(layers, shapes, source) | {"num_hidden_layers": count or 1}
    query_size = _out_features(shapes, f"{_ATTENTION}q_proj.weight") or own["hidden_size"]
    own.setdefault("head_dim", query_size // heads)
    head_dim = _whole_number(f"head_dim in {source}", own["head_dim"], least=1)
    key_heads = _out_features(shapes, f"{_ATTENTION}k_proj.weight") // head_dim
    own.setdefault("num_key_value_heads", key_heads or heads)
    if "intermediate_size_mlp" in layers:  # Llama 4's intermediate_size is an expert's.
        own["intermediate_size"] = layers["intermediate_size_mlp"]
    kinds = layers.get("layer_types")
    if (
        isinstance(kinds, list)
        and len(kinds) == count
        and all(k in _ATTENTION_LAYERS for k in kinds)
    ):
        own["layer_types"] = kinds
    own["rope_parameters"] = _rope_parameters(layers, head_dim, source)
    try:
        config = AutoConfig.for_model(**own)
    except Exception as error:  # transformers has error classes of its own.
        raise ValueError(f"config.json in {source} is not valid: {error}") from error
    if config.hidden_act not in ACT2FN:
        raise ValueError(f"hidden_act in {source} is unknown: {config.hidden_act!r}")
    family_of(config)
    return config


def _rope_parameters(layers: Mapping[str, Any], head_dim: int, source: str) -> dict[str, Any]:
    given = {key: layers[key] for key in ("rope_theta", "partial_rotary_factor") if key in layers}
    for key in ("rope_parameters", "rope_scaling"):
        part = _without_nulls(_mapping(layers, key, source))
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


def _named_aux_layers(
    settings: Mapping[str, Any], nested: Mapping[str, Any], config: SpeculativeConfig
) -> list[int]:
    """Returns the layers whose inputs are read. Some keys count outputs, which are one lower."""
    for key, ids, shift in (
        ("eagle3_layers_to_capture", config.eagle3_layers_to_capture, 1),
        (_AUX_LAYERS_KEY, settings.get(_AUX_LAYERS_KEY), 0),
        (f"eagle_config.{_AUX_LAYERS_KEY}", nested.get(_AUX_LAYERS_KEY), 1),
        ("target_layer_ids", settings.get("target_layer_ids"), 1),
        ("eagle_config.layer_ids", nested.get("layer_ids"), 0),
    ):
        if not isinstance(ids, list | tuple | None):
            raise ValueError(f"{key} must be a list of layers, got {ids!r}")
        if ids:
            return [_whole_number(f"each of the aux layers {list(ids)}", i) + shift for i in ids]
    return []


def _aux_layers(
    settings: Mapping[str, Any],
    nested: dict[str, Any],
    shapes: Shapes,
    layers: int,
    config: SpeculativeConfig,
) -> tuple[int, ...]:
    """Returns the layers in rising order, since engines collect their states as the model runs."""
    named = _named_aux_layers(settings, nested, config)
    if "fc.weight" not in shapes:
        if config.eagle3_layers_to_capture:
            raise ValueError(
                "eagle3_layers_to_capture is given, but the drafter has no fc.weight to merge them"
            )
        # Otherwise the named layers say that the fc has gone missing, which the loader reports.
        if not named or (nested | _without_nulls(settings)).get("use_aux_hidden_state") is False:
            return ()
    return tuple(sorted(named or (2, layers // 2, layers - 3)))
