"""What the decoder needs to know of a model family. Each family is a file in ``models/``."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mtp_ops.cache.paged_kv import KVSpec
from mtp_ops.cache.state_cache import LayerSpec
from mtp_ops.hf import models
from mtp_ops.hf.adapting import gated_delta, sparse_attention
from mtp_ops.layers.image_attention import InImages


class Layout(NamedTuple):
    """The names of an MTP module's tensors, under its prefix."""

    prefix: str  # {index} counts MTP modules; {layer} goes on from the target's last layer
    enorm: str
    hnorm: str
    eh_proj: str
    norm: str
    hidden_first: bool = False
    layer_prefix: str = ""  # of the decoder layer's tensors

    @property
    def is_numbered(self) -> bool:
        return "{" in self.prefix

    def module_prefix(self, config: PreTrainedConfig, index: int) -> str:
        if index and not self.is_numbered:
            raise ValueError(f"only one MTP module is supported under the prefix {self.prefix!r}")
        layer = config.get_text_config().num_hidden_layers + index
        return self.prefix.format(index=index, layer=layer)


DEEPSEEK = Layout("model.layers.{layer}.", "enorm", "hnorm", "eh_proj", "shared_head.norm")
MIMO = Layout(
    "model.mtp_layers.{index}.",
    "token_layernorm",
    "hidden_layernorm",
    "input_proj",
    "final_layernorm",
    hidden_first=True,
)
QWEN = Layout(
    "mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", layer_prefix="layers.0."
)


class Multimodal(NamedTuple):
    """A model that holds a family's text model beside encoders, which the decoder never runs."""

    model_type: str
    encoders: tuple[str, ...]  # the prefixes of their tensors
    image_inputs: tuple[str, ...] = ()  # the arguments of its get_image_features, in order
    type_ids: str = "mm_token_type_ids"  # This input marks the tokens of images.
    position_axes: int = 1
    # If the whole model treats text otherwise than its text model, it is loaded with these unset.
    encoder_settings: tuple[str, ...] = ()
    ignored_settings: tuple[str, ...] = ()  # Only the text model on its own applies these.
    renames_adapters: bool = True  # transformers fits the whole model's adapters to the text model.


class Heads(NamedTuple):
    """The heads between which tensor parallelism cuts one part of a layer."""

    noun: str
    setting: str  # the config's key for their number
    is_recurrent: bool = False


class ShardingPlan(NamedTuple):
    """Has paths within a layer."""

    by_output: tuple[str, ...]  # A rank computes some of their features,
    by_input: tuple[str, ...]  # and feeds them to these, whose results the ranks add up.


class ModelParts(NamedTuple):
    """The engine calls these in turn, and never the model's own ``forward``."""

    embed: nn.Module
    rotary: nn.Module
    layers: list[nn.Module]
    norm: nn.Module
    head: nn.Module
    logit_cap: float | None = None  # The head's logits become cap * tanh(logits / cap).
    per_layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None


class LayerArguments(nn.Module):
    """Picks a layer's keyword arguments from the inputs that all layers get."""

    def forward(self, inputs: Any, cache: Any) -> dict[str, Any]:
        """``cache.read()`` gives keys and values to a layer that makes none."""
        return {"position_embeddings": inputs}


@dataclasses.dataclass(frozen=True)
class Family:
    """The methods suit models shaped like Llama. Other families override them in a subclass."""

    transformers_type: str  # the model_type of the transformers classes that run it
    layouts: tuple[Layout, ...] = (DEEPSEEK, MIMO)  # a new module gets the first
    latent_attention: bool = False
    indexer: sparse_attention.Indexer | None = None  # It picks what latent attention sees.
    has_experts: bool = False
    # "sigmoid" if its routers are DeepSeek's, and "softmax" if Qwen's. Others run as they are.
    router_scoring: str | None = None
    top_k_setting: str = "num_experts_per_tok"  # the config's key for the experts of a token
    can_shard: bool = True
    has_recurrence: bool = False  # whether its linear_attention layers follow the gated delta rule
    multimodal: Multimodal | None = None
    # The config's keys for the number of MTP modules. The first that is set counts, since a
    # trained head's folder may keep its base model's second one.
    mtp_count_settings: tuple[str, ...] = ("num_mtp_layers", "num_nextn_predict_layers")
    releases_hide_mtp: bool = False  # Its releases have an MTP module that no config declares.
    # Changes to the model's config, after which its layer 0 is of the MTP layer's kind.
    mtp_layer_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def config_class(self) -> Any:
        return transformers.CONFIG_MAPPING[self.transformers_type]

    def is_multimodal(self, model_type: object) -> bool:
        return self.multimodal is not None and model_type == self.multimodal.model_type

    def plain_classes(self, config: PreTrainedConfig) -> dict[str, Any]:
        """transformers' classes for the model and each module down to its trunk, by their paths."""
        trunk = transformers.MODEL_MAPPING[self.config_class]
        if not self.is_multimodal(config.model_type):
            return {"": transformers.MODEL_FOR_CAUSAL_LM_MAPPING[self.config_class], "model": trunk}
        outer = transformers.CONFIG_MAPPING[config.model_type]
        return {
            "": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[outer],
            "model": transformers.MODEL_MAPPING[outer],
            "model.language_model": trunk,
        }

    def parts(self, model: Any) -> ModelParts:
        """Whatever the model does between its parts, such as a scale or a cap, belongs in them."""
        trunk = model.get_decoder()
        layers = list(trunk.layers[: text_config(model).num_hidden_layers])
        return ModelParts(trunk.embed_tokens, trunk.rotary_emb, layers, trunk.norm, model.lm_head)

    def layer_arguments(self, layer: nn.Module) -> LayerArguments:
        return LayerArguments()

    def attention_in_images(self, config: PreTrainedConfig, is_sliding: bool) -> InImages:
        """Says how such a layer lets the tokens of one image see each other."""
        return "causal"

    def unused_weights(self, config: PreTrainedConfig) -> tuple[str, ...]:
        """Returns parts of the names of tensors that releases store, and no model reads."""
        return ()

    def is_recurrent(self, layer: nn.Module) -> bool:
        """The layer may lie inside a wrapper."""
        names = (name for name, _ in layer.named_modules())
        return self.has_recurrence and any(name.endswith("linear_attn") for name in names)

    def state_spec(self, layer: nn.Module, config: PreTrainedConfig) -> LayerSpec:
        """Says what a decoder layer keeps of the tokens that it has seen."""
        if self.is_recurrent(layer):
            return gated_delta.state_spec(layer)
        if self.indexer is not None:
            return sparse_attention.state_spec(layer)
        attention = attention_of(layer)
        if self.latent_attention:
            return KVSpec((1, attention.kv_lora_rank), (1, attention.qk_rope_head_dim))
        # The config's number may be too large, since a rank holds only some of the heads.
        size = getattr(attention.k_proj, "out_features", None)
        heads = size // attention.head_dim if size else config.num_key_value_heads
        return KVSpec((heads, attention.head_dim), (heads, attention.head_dim))

    def sharding_plan(self) -> ShardingPlan:
        """Names the linears that tensor parallelism cuts, in any layer that has them.

        transformers' own plans differ between its releases, and keep recurrent states whole.
        An indexer stays whole, so that all ranks pick the same entries with no collective.
        """
        attention = ["q_proj", "q_b_proj", "kv_b_proj", "k_proj", "v_proj"]
        mixer = ["in_proj_z", "in_proj_a", "in_proj_b", "in_proj_qkvz", "in_proj_ba"]
        return ShardingPlan(
            (
                *(f"self_attn.{name}" for name in attention),
                *(f"linear_attn.{name}" for name in mixer),
                *("mlp.gate_proj", "mlp.up_proj"),
            ),
            ("self_attn.o_proj", "linear_attn.out_proj", "mlp.down_proj"),
        )

    def sharded_heads(self) -> Mapping[str, Heads]:
        """Returns them by the name of their part of a layer. Other parts may be cut anywhere."""
        heads = {"self_attn": Heads("key-value head", "num_key_value_heads")}
        if self.latent_attention:
            heads["self_attn"] = Heads("attention head", "num_attention_heads")
        if self.has_recurrence:
            heads["linear_attn"] = Heads("recurrent key head", "linear_num_key_heads", True)
        return heads


def text_config(model: Any) -> Any:
    """A multimodal model keeps the settings of its text model apart from its own."""
    return model.config.get_text_config()


def attention_of(layer: nn.Module) -> Any:
    """The layer may lie inside a wrapper."""
    return next(part for name, part in layer.named_modules() if name.endswith("self_attn"))


@functools.cache
def families() -> dict[str, Family]:
    """By ``model_type``, which is the name of the family's file, or that of its text model."""
    names = sorted(module.name for module in pkgutil.iter_modules(models.__path__))
    found = {name: importlib.import_module(f"{models.__name__}.{name}").FAMILY for name in names}
    return found | {each.transformers_type: each for each in found.values() if each.multimodal}


_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_SETTINGS = ("conv_kernel", "mamba_d_conv", "state_size", "lru_width", "rescale_every")


def family_named(model_type: object, settings: Mapping[str, Any]) -> Family:
    """Raises ValueError for an unknown family. ``settings`` are its config's, and show why."""
    if isinstance(model_type, str) and model_type in families():
        return families()[model_type]
    text = settings.get("text_config") or settings
    others = set(text.get("layer_types") or ()) - _ATTENTION_LAYERS - sparse_attention.LAYER_TYPES
    stateful = sorted(kind for kind in others if "sparse" not in kind and "chunked" not in kind)
    if stateful or any(setting in text for setting in _RECURRENT_SETTINGS):
        raise ValueError(
            f"{model_type} has {', '.join(stateful) or 'recurrent'} layers, whose state cannot be "
            f"rewound after a rejected draft unless the decoder knows the family, and it knows "
            f"only {', '.join(families())}"
        )
    raise ValueError(
        f"model_type {model_type!r} is not supported; use one of {', '.join(families())}"
    )


def family_of(config: PreTrainedConfig) -> Family:
    """Raises ValueError, with the cause, for a model that the decoder cannot run."""
    family = families().get(config.model_type) or family_named(config.model_type, config.to_dict())
    config = config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    known = _ATTENTION_LAYERS | ({"linear_attention"} if family.has_recurrence else set())
    if family.indexer is not None:
        family.indexer.check(config)
    elif others := kinds - known:
        raise ValueError(f"the state of {', '.join(sorted(others))} layers cannot be rewound")
    if len(kinds) > 1 and not _reads(config, "layer_types"):
        raise ValueError(f"{config.model_type} with mixed layer_types is not supported")
    if not getattr(config, "is_causal", True):
        raise ValueError(
            "is_causal=False is not supported: a token must not see the drafts after it"
        )
    # Some families have parameters for each type of layer.
    for rope in (config.rope_parameters, *filter(None, map(config.rope_parameters.get, kinds))):
        rope_type = rope.get("rope_type", "default")
        if "dynamic" in rope_type or rope_type == "longrope":
            raise ValueError(
                f"rope_type {rope_type!r} changes its frequencies with the longest position it has "
                f"seen, and that cannot be rewound after a rejected draft"
            )
    return family


def _reads(config: PreTrainedConfig, setting: str) -> bool:
    """A config keeps any entry of its file, but its model reads only the declared ones."""
    return setting in {field.name for field in dataclasses.fields(config)}


def length_limits(config: PreTrainedConfig) -> dict[str, int]:
    """The settings by which transformers' cache drops entries that the model's mask still shows.

    Past their value, its own text depends on how much of it was the prompt.
    """
    names = [] if _reads(config, "sliding_window") else ["sliding_window"]
    if (layer_types := getattr(config, "layer_types", None)) is None:
        names.append("attention_chunk_size")
    elif "sliding_attention" not in layer_types:
        return {}
    return {name: size for name in names if (size := getattr(config, name, None)) is not None}


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Returns each layer's sliding window, or None for one that attends to the whole text."""
    window = config.sliding_window if _reads(config, "sliding_window") else None
    if not _reads(config, "layer_types"):
        return [window] * config.num_hidden_layers
    kinds = config.layer_types[: config.num_hidden_layers]
    return [window if kind == "sliding_attention" else None for kind in kinds]
