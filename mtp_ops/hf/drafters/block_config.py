"""Reads a block drafter's layout from z-lab's, DeepSpec's or speculators' config.json.

Their trainers build the module from that file, so what it says must agree with the tensors. Those
fill in what it leaves out.
"""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from mtp_ops.hf.drafters.block_module import BlockLayout
from mtp_ops.hf.drafters.shared_config import (
    ATTENTION,
    FULL,
    SLIDING,
    SPECULATORS_BLOCKS,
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
from mtp_ops.ops.tree.tree_arguments import MAX_BRANCHING

_NESTED = "dflash_config"
# Each of these changes the drafts in a way that the module lacks, unless it has such a value.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "logit_scale": (1,),
    "attention_value_scale": (1,),
    "final_logit_softcapping": (0,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "is_neox_style": (True,),
    "target_hidden_reduction": ("none",),
    "projector_type": ("dflash", "dspark", "dflash2"),
    "markov_head_type": ("vanilla",),
}
# A config that names a variant and leaves out these sizes gets the released ones.
_RELEASED_SIZES = {
    "dspark": {"markov_rank": 256},
    "dflash2": {
        "conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16,
    },
}  # fmt: skip


def is_declared(settings: Mapping[str, Any]) -> bool:
    architectures = str(settings.get("architectures")).lower()
    is_named = "dflash" in architectures or "dspark" in architectures
    return is_named or _NESTED in settings or settings.get(SPECULATORS_KEY) in SPECULATORS_BLOCKS


class _Labels:
    """A setting may lie in ``dflash_config``, at the top level, or with the layers' sizes."""

    def __init__(self, settings: Mapping[str, Any], source: str) -> None:
        self.source, self.layers = source, layer_settings(settings, source)
        nested = without_nulls(mapping(settings, _NESTED, source))
        self.values = self.layers | without_nulls(settings) | nested
        self.is_speculators = SPECULATORS_KEY in self.values
        keys = SPECULATORS_KEY, "architectures", "projector_type"
        names = str([self.values.get(key) for key in keys]).lower()
        self.variant = next((each for each in _RELEASED_SIZES if each in names), "dflash")

    def number(self, key: str, default: int | None = None, least: int = 0) -> int:
        if (value := self.values.get(key, default)) is None:
            raise ValueError(f"{self.source} needs a config.json that gives the drafter's {key}")
        return whole_number(f"{key} in {self.source}", value, least)

    def flag(self, *keys: str) -> bool | None:
        """Returns the first of these that is set."""
        if (key := next((key for key in keys if key in self.values), None)) is None:
            return None
        if not isinstance(value := self.values[key], bool):
            raise ValueError(f"{key} in {self.source} must be true or false, got {value!r}")
        return value


def read_layout(
    settings: Mapping[str, Any], shapes: Shapes, source: str, target: PreTrainedConfig
) -> BlockLayout:
    """Raises ValueError, with the cause, for a drafter that is faulty or does not fit.

    Without ``shapes``, the config alone decides.
    """
    check_speculators_kind(settings, source)
    labels = _Labels(settings, source)
    for key, neutral in _NEUTRAL.items():
        if (value := labels.values.get(key, neutral[0])) not in neutral:
            raise ValueError(
                f"{key} in {source} is {value!r}, which is not supported; it must be "
                f"{' or '.join(map(repr, neutral))}"
            )
    config = _layer_config(labels, shapes, target)
    sizes = _variant_sizes(labels, shapes, config.hidden_size)
    is_shifted = _is_shifted(labels, bool(sizes["markov_rank"]))
    head_rows, has_d2t = _head(labels, shapes, config.vocab_size)
    windows, causal = _spans(labels, config.num_hidden_layers)
    layout = BlockLayout(
        config,
        _aux_layers(labels, config),
        labels.number("block_size", least=1 if is_shifted else 2),
        labels.number("mask_token_id"),
        windows,
        causal,
        is_shifted=is_shifted,
        head_rows=head_rows,
        has_embedding="embed_tokens.weight" in shapes,
        has_d2t=has_d2t,
        **sizes,
    )
    layout.check_fits(target, source)
    most_candidates = min(head_rows or config.vocab_size, MAX_BRANCHING)
    for key, value, most in (
        ("mask_token_id", layout.mask_token_id, config.vocab_size - 1),
        ("selector_top_k", layout.selector_top_k, most_candidates),
    ):
        if value > most:
            raise ValueError(f"{key} in {source} must be at most {most}, got {value}")
    return layout


def settings_of(layout: BlockLayout) -> dict[str, Any]:
    """Returns a config.json that gives this layout again.

    It is z-lab's, which the most engines read. That has no Markov head and no shift, so a drafter
    with either gets DeepSpec's.
    """
    settings = layout.config.to_diff_dict() | window_settings(layout.windows)
    # Before its version 5, transformers reads the base only here.
    settings["rope_theta"] = layout.config.rope_parameters["rope_theta"]
    settings["block_size"] = layout.block_size
    if layout.has_d2t:
        settings["draft_vocab_size"] = layout.head_rows
    if list(layout.causal) != [window is not None for window in layout.windows]:
        if len(set(layout.causal)) > 1:
            raise ValueError(
                f"config.json can make all layers causal, none, or the sliding ones, but not "
                f"{list(layout.causal)}"
            )
        settings["is_causal"] = layout.causal[0]
    own: dict[str, Any] = {
        "mask_token_id": layout.mask_token_id,
        "target_layer_ids": [layer - 1 for layer in layout.aux_layers],
    }
    own |= {key: size for key in _RELEASED_SIZES["dflash2"] if (size := getattr(layout, key))}
    if layout.is_shifted or layout.markov_rank:
        own |= {"markov_rank": layout.markov_rank, "markov_head_type": "vanilla"}
        own |= {"sample_from_anchor": layout.is_shifted, "enable_confidence_head": False}
        return settings | own | {"architectures": ["Qwen3DSparkModel"]}
    is_second = layout.conv_kernel_size and layout.selector_rank
    architecture = "DFlash2DraftModel" if is_second else "DFlashDraftModel"
    return settings | {"architectures": [architecture], _NESTED: own}


def _layer_config(labels: _Labels, shapes: Shapes, target: PreTrainedConfig) -> PreTrainedConfig:
    """The layers are Qwen3's, whichever family the config names."""
    is_biased = labels.flag("attention_bias")
    decided = {
        "model_type": "qwen3",
        "num_hidden_layers": labels.number("num_hidden_layers", count_layers(shapes) or None, 1),
        "attention_bias": f"{ATTENTION}q_proj.bias" in shapes if is_biased is None else is_biased,
        "num_target_layers": labels.number("num_target_layers", target.num_hidden_layers),
    }
    config = layer_config(labels.layers, shapes, labels.source, decided)
    if (width := labels.number("target_hidden_size", config.hidden_size)) != config.hidden_size:
        raise ValueError(
            f"target_hidden_size in {labels.source} is {width}, but a block drafter must have the "
            f"model's width, and its own is {config.hidden_size}"
        )
    # speculators' trainer rotates whole heads whatever this says. Other tools disagree on it.
    share = config.rope_parameters.pop("partial_rotary_factor", 1)
    if share != 1 and not labels.is_speculators:
        raise ValueError(
            f"partial_rotary_factor in {labels.source} is {share}, but a block drafter rotates "
            f"whole heads; remove it if it was only copied from the model"
        )
    return config


def _aux_layers(labels: _Labels, config: PreTrainedConfig) -> tuple[int, ...]:
    """Returns the layers whose inputs are read. All but speculators count outputs, one lower."""
    key = "aux_hidden_state_layer_ids" if labels.is_speculators else "target_layer_ids"
    ids = labels.values.get(key)
    if ids is None and not labels.is_speculators:
        count, layers = config.num_hidden_layers, config.num_target_layers
        ids = [layers // 2]
        if count > 1:
            ids = [round(1 + index * (layers - 4) / (count - 1)) for index in range(count)]
    if not isinstance(ids, list) or not ids:
        raise ValueError(f"{key} in {labels.source} must be a list of layers, got {ids!r}")
    shift = int(not labels.is_speculators)
    inputs = [whole_number(f"each of {key} in {labels.source}", i, -shift) + shift for i in ids]
    # speculators trains on states that vLLM collects as the model runs.
    return tuple(sorted(inputs) if labels.is_speculators else inputs)


def _spans(labels: _Labels, count: int) -> tuple[tuple[int | None, ...], tuple[bool, ...]]:
    """Returns each layer's window, and whether its block is causal."""
    kinds = labels.values.get("layer_types", [FULL] * count)
    if (named := sliding_layers(kinds, count)) is None:
        raise ValueError(
            f"layer_types in {labels.source} must be {FULL!r} or {SLIDING!r} for each of its "
            f"{count} layers, got {kinds!r}"
        )
    slides = [True] * count if labels.flag("use_swa") and not any(named) else named
    key = "swa_window_size" if "swa_window_size" in labels.values else "sliding_window"
    if any(named) and key == "sliding_window" and labels.flag("use_sliding_window") is False:
        raise ValueError(
            f"layer_types in {labels.source} has sliding layers, but use_sliding_window is false"
        )
    windows = tuple(labels.number(key, least=1) if each else None for each in slides)
    if labels.is_speculators:
        # Its trainer keeps full layers two-way in any case.
        is_open = labels.flag("sliding_window_non_causal")
        is_open = labels.variant == "dflash2" if is_open is None else is_open
        return windows, tuple(each and not is_open for each in named)
    # A layer that slides only by use_swa stays two-way, as in vLLM.
    is_causal = labels.flag("is_causal", "causal")
    return windows, tuple(each if is_causal is None else is_causal for each in named)


def _is_shifted(labels: _Labels, has_markov_head: bool) -> bool:
    if (is_shifted := labels.flag("sample_from_anchor", "shift_label")) is not None:
        return is_shifted
    if labels.is_speculators or labels.flag("dspark_bonus_anchor"):
        return False
    if has_markov_head and labels.variant != "dspark":
        raise ValueError(
            f"{labels.source} has DSpark's Markov head, but its config.json does not say which "
            f"row gives the first draft; set sample_from_anchor"
        )
    return labels.variant == "dspark"


def _head(labels: _Labels, shapes: Shapes, vocabulary: int) -> tuple[int | None, bool]:
    """Returns the rows of the drafter's own head, if any, and whether a d2t maps them."""
    stored = out_features(shapes, "lm_head.weight")
    rows = labels.number("draft_vocab_size", stored or vocabulary, least=1)
    has_d2t = "d2t" in shapes or rows != vocabulary
    return rows if has_d2t or "lm_head.weight" in shapes else None, has_d2t


def _variant_sizes(labels: _Labels, shapes: Shapes, width: int) -> dict[str, int]:
    """Returns the layout's fields for DSpark and DFlash2. A part that is absent has 0."""
    kernel = shapes.get("layers.0.attention_conv.base_kernel", ())
    taps = kernel[1] if len(kernel) > 1 else 0
    changes = out_features(shapes, "layers.0.attention_conv.kernel_projection.weight")
    stored = {
        "markov_rank": next(iter(shapes.get("markov_head.markov_w1.weight", ())[1:]), 0),
        "conv_kernel_size": taps,
        "conv_group_size": changes and 2 * taps * width // changes,
        "selector_rank": out_features(shapes, "candidate_selector.hidden_projection.weight"),
    }
    released = _RELEASED_SIZES.get(labels.variant, {})
    sizes = {key: labels.number(key, size or released.get(key, 0)) for key, size in stored.items()}
    if sizes["selector_rank"]:
        top_k = _RELEASED_SIZES["dflash2"]["selector_top_k"]  # No tensor shows it.
        sizes["selector_top_k"] = labels.number("selector_top_k", top_k, least=1)
        if sizes["markov_rank"]:
            raise ValueError(
                f"{labels.source} has both a markov_rank and a selector_rank, but only DSpark's "
                f"head or DFlash2's can pick the drafts"
            )
    group = sizes["conv_group_size"]
    if sizes["conv_kernel_size"] and (not group or width % group):
        raise ValueError(
            f"conv_group_size in {labels.source} must divide its width of {width}, got {group}"
        )
    return sizes
