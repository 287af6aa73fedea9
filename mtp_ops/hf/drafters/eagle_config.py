"""Reads an EAGLE drafter's layout. Tensors decide it, and config.json gives what they cannot show.

Exporters copy labels from the target, nest them, or rename them, so a label proves little.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.drafters.eagle_module import EagleLayout
from mtp_ops.hf.drafters.shared_config import (
    ATTENTION,
    SPECULATORS_KEY,
    Shapes,
    check_speculators_kind,
    count_layers,
    layer_config,
    layer_settings,
    mapping,
    out_features,
    sliding_layers,
    whole_number,
    window_settings,
    without_nulls,
)

EAGLE3_MARK = "layers.0.hidden_norm.weight"
_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


def read_layout(
    settings: Mapping[str, Any],
    shapes: Shapes,
    source: str,
    target: PreTrainedConfig,
    config: SpeculativeConfig,
) -> EagleLayout:
    """Raises ValueError, with the cause, for a drafter that is faulty or does not fit."""
    check_speculators_kind(settings, source)
    is_third = EAGLE3_MARK in shapes
    if not is_third and (config.decoding_type == "Eagle3" or config.eagle3_layers_to_capture):
        raise ValueError(f"the config asks for EAGLE-3, but {source} holds EAGLE-1 or 2")
    if "d2t" in shapes and "lm_head.weight" not in shapes:
        raise ValueError(f"{source} has a d2t, but its lm_head.weight is missing")
    nested = mapping(settings, "eagle_config", source)
    given, count = layer_settings(settings, source), count_layers(shapes) or 1
    decided = _layer_class(given, shapes) | {"num_hidden_layers": count}
    if "is_causal" in given:
        decided["is_causal"] = given["is_causal"]
    layers = layer_config(given, shapes, source, decided)
    aux_layers: tuple[int, ...] = ()
    if is_third:
        aux_layers = _aux_layers(settings, nested, shapes, target.num_hidden_layers, config)
    target_hidden_size = settings.get("target_hidden_size") or layers.hidden_size

    def says(*keys: str) -> bool:
        return any(settings.get(key) or nested.get(key) for key in keys)

    layout = EagleLayout(
        layers,
        whole_number(f"target_hidden_size in {source}", target_hidden_size),
        aux_layers,
        (out_features(shapes, "lm_head.weight") or 1) if "lm_head.weight" in shapes else None,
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
        windows=_windows(given, count, SPECULATORS_KEY in settings, source),
    )
    layout.check_fits(target, source)
    return layout


def implied_shapes(
    settings: Mapping[str, Any], source: str, target: PreTrainedConfig, config: SpeculativeConfig
) -> Shapes:
    """Returns the tensors that decide a layout, as far as config.json foretells them."""
    layers, nested = layer_settings(settings, source), mapping(settings, "eagle_config", source)
    labels = nested | without_nulls(settings)
    is_third = bool(
        config.decoding_type == "Eagle3"
        or "eagle3" in f"{labels.get('architectures')} {labels.get(SPECULATORS_KEY)}".lower()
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
        f"{ATTENTION}q_norm.weight": layers.get("model_type") == "qwen3",
        f"{ATTENTION}q_proj.bias": biased or layers.get("model_type") == "qwen2",
        f"{ATTENTION}o_proj.bias": biased,
        "layers.0.mlp.up_proj.bias": layers.get("mlp_bias"),
    }
    count = whole_number(f"num_hidden_layers in {source}", layers.get("num_hidden_layers", 1), 1)
    shapes: dict[str, Sequence[int]] = {name: () for name, there in present.items() if there}
    shapes |= {f"layers.{index}.post_attention_layernorm.weight": () for index in range(count)}
    if draft_vocab_size:
        shapes["lm_head.weight"] = [
            whole_number(f"draft_vocab_size in {source}", draft_vocab_size, 1)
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
    settings |= window_settings(layout.windows or [None] * layout.config.num_hidden_layers)
    for name in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"):
        settings[name] = getattr(layout, name)
    return settings | ({_AUX_LAYERS_KEY: list(layout.aux_layers)} if layout.aux_layers else {})


def _layer_class(layers: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    """Picks the model_type whose layers have these tensors. They all compute alike otherwise."""
    biased = f"{ATTENTION}o_proj.bias" in shapes
    if f"{ATTENTION}q_norm.weight" in shapes:
        return {"model_type": "qwen3", "attention_bias": biased}
    if f"{ATTENTION}q_proj.bias" in shapes and not biased:
        return {"model_type": "qwen2"}
    if layers["hidden_size"] % layers["num_attention_heads"]:  # Llama's config refuses this.
        return {"model_type": "mistral", "sliding_window": None}
    mlp_bias = "layers.0.mlp.up_proj.bias" in shapes
    return {"model_type": "llama", "attention_bias": biased, "mlp_bias": mlp_bias}


def _windows(
    layers: Mapping[str, Any], count: int, needs_types: bool, source: str
) -> tuple[int | None, ...]:
    """Qwen's configs hold a ``sliding_window`` even where nothing slides."""
    is_qwen = str(layers.get("model_type")).startswith("qwen") or "max_window_layers" in layers
    slides = sliding_layers(layers.get("layer_types"), count)
    is_used = layers.get("use_sliding_window", slides is not None or not is_qwen)
    # Other layer_types were copied from the target, and the window with them.
    is_unnamed = slides is None and (needs_types or "layer_types" in layers)
    if "sliding_window" not in layers or not is_used or is_unnamed:
        return (None,) * count
    if slides is None:
        first = whole_number(f"max_window_layers in {source}", layers.get("max_window_layers", 0))
        slides = [index >= first for index in range(count)]
    name, window = f"sliding_window in {source}", layers["sliding_window"]
    return tuple(whole_number(name, window, least=1) if each else None for each in slides)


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
            return [whole_number(f"each of the aux layers {list(ids)}", i) + shift for i in ids]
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
        if not named or (nested | without_nulls(settings)).get("use_aux_hidden_state") is False:
            return ()
    return tuple(sorted(named or (2, layers // 2, layers - 3)))
