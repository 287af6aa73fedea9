"""What the decoder needs to know of a model family. Each family is a file in ``models/``."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers
from torch import nn
from transformers import PreTrainedConfig

from mtp_ops.cache.paged_kv import KVSpec
from mtp_ops.cache.state_cache import StateSpec
from mtp_ops.hf import models


class Layout(NamedTuple):
    """The names of an MTP module's tensors. Its decoder layer lies directly under the prefix."""

    prefix: str  # {index} counts MTP modules; {layer} goes on from the target's last layer
    enorm: str
    hnorm: str
    eh_proj: str
    norm: str
    hidden_first: bool = False

    def module_prefix(self, config: PreTrainedConfig, index: int) -> str:
        return self.prefix.format(index=index, layer=config.num_hidden_layers + index)


DEEPSEEK = Layout("model.layers.{layer}.", "enorm", "hnorm", "eh_proj", "shared_head.norm")
MIMO = Layout(
    "model.mtp_layers.{index}.",
    "token_layernorm",
    "hidden_layernorm",
    "input_proj",
    "final_layernorm",
    hidden_first=True,
)


class ModelParts(NamedTuple):
    """The engine calls these in turn, and never the model's own ``forward``."""

    embed: nn.Module
    rotary: nn.Module
    layers: list[nn.Module]
    norm: nn.Module
    head: nn.Module


@dataclasses.dataclass(frozen=True)
class Family:
    """The methods suit models shaped like Llama. Other families override them in a subclass."""

    transformers_type: str  # the model_type of the transformers classes that run it
    layouts: tuple[Layout, ...] = (DEEPSEEK, MIMO)  # a new module gets the first
    latent_attention: bool = False
    has_experts: bool = False
    # Changes to the model's config, after which its layer 0 is of the MTP layer's kind.
    mtp_layer_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def config_class(self) -> Any:
        return transformers.CONFIG_MAPPING[self.transformers_type]

    @property
    def model_class(self) -> Any:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[self.config_class]

    @property
    def trunk_class(self) -> Any:
        return transformers.MODEL_MAPPING[self.config_class]

    def parts(self, model: Any) -> ModelParts:
        """Whatever the model does between its parts, such as a scale or a cap, belongs in them."""
        trunk = model.get_decoder()
        layers = list(trunk.layers[: model.config.num_hidden_layers])
        return ModelParts(trunk.embed_tokens, trunk.rotary_emb, layers, trunk.norm, model.lm_head)

    def state_spec(self, layer: nn.Module, config: PreTrainedConfig) -> StateSpec:
        """Says what a decoder layer keeps of the tokens that it has seen."""
        attention = attention_of(layer)
        if self.latent_attention:
            return KVSpec((1, attention.kv_lora_rank), (1, attention.qk_rope_head_dim))
        # The config's number may be too large, since a rank holds only some of the heads.
        size = getattr(attention.k_proj, "out_features", None)
        heads = size // attention.head_dim if size else config.num_key_value_heads
        return KVSpec((heads, attention.head_dim), (heads, attention.head_dim))

    def sharding_plan(self, config: PreTrainedConfig) -> Mapping[str, str]:
        """Says how tensor parallelism cuts each linear layer, in transformers' terms."""
        return config.base_model_tp_plan or {}


def attention_of(layer: nn.Module) -> Any:
    """The layer may lie inside a wrapper."""
    return next(part for name, part in layer.named_modules() if name.endswith("self_attn"))


@functools.cache
def families() -> dict[str, Family]:
    """By ``model_type``, which is the name of the family's file."""
    names = sorted(module.name for module in pkgutil.iter_modules(models.__path__))
    return {name: importlib.import_module(f"{models.__name__}.{name}").FAMILY for name in names}


_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_SETTINGS = ("conv_kernel", "mamba_d_conv", "state_size", "lru_width", "rescale_every")


def family_named(model_type: object, settings: Mapping[str, Any]) -> Family:
    """Raises ValueError for an unknown family. ``settings`` are its config's, and show why."""
    if isinstance(model_type, str) and model_type in families():
        return families()[model_type]
    text = settings.get("text_config") or settings
    others = set(text.get("layer_types") or ()) - _ATTENTION_LAYERS
    stateful = sorted(kind for kind in others if "sparse" not in kind and "chunked" not in kind)
    if stateful or any(setting in text for setting in _RECURRENT_SETTINGS):
        raise ValueError(
            f"{model_type} has {', '.join(stateful) or 'recurrent'} layers, whose state cannot be "
            f"rewound after a rejected draft"
        )
    raise ValueError(
        f"model_type {model_type!r} is not supported; use one of {', '.join(families())}"
    )


def family_of(config: PreTrainedConfig) -> Family:
    """Raises ValueError, with the cause, for a model that the decoder cannot run."""
    family = families().get(config.model_type) or family_named(config.model_type, config.to_dict())
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - _ATTENTION_LAYERS:
        raise ValueError(f"the state of {', '.join(sorted(others))} layers cannot be rewound")
    if len(kinds) > 1 and not _reads_layer_types(config):
        raise ValueError(f"{config.model_type} with mixed layer_types is not supported")
    if not getattr(config, "is_causal", True):
        raise ValueError(
            "is_causal=False is not supported: a token must not see the drafts after it"
        )
    rope_type = config.rope_parameters.get("rope_type", "default")
    if "dynamic" in rope_type or rope_type == "longrope":
        raise ValueError(
            f"rope_type {rope_type!r} changes its frequencies with the longest position it has "
            f"seen, and that cannot be rewound after a rejected draft"
        )
    return family


def _reads_layer_types(config: PreTrainedConfig) -> bool:
    """Other families give every layer the window, whatever such a list says."""
    return "layer_types" in {field.name for field in dataclasses.fields(config)}


def attention_windows(config: PreTrainedConfig) -> dict[str, int]:
    """The settings that keep some layer from attending to a sequence longer than their value."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None:
        # transformers' cache then drops old entries by either setting, whatever the family.
        names = ["sliding_window", "attention_chunk_size"]
    else:
        slides = "sliding_attention" in layer_types or not _reads_layer_types(config)
        names = ["sliding_window"] if slides else []
    return {name: size for name in names if (size := getattr(config, name, None)) is not None}
