"""The model families that the decoder runs, and where checkpoints keep their MTP weights."""

from typing import NamedTuple

from transformers import PreTrainedConfig


class Layout(NamedTuple):
    """Names under ``prefix``. The decoder layer's own tensors lie directly under it."""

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


class Family(NamedTuple):
    layouts: tuple[Layout, ...] = (DEEPSEEK, MIMO)
    latent_attention: bool = False


DENSE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# By model_type. Each is an embedding, a stack of rotary attention layers, a norm and a head, with
# nothing in between, because the adapter calls those parts itself.
FAMILIES = {
    "deepseek_v3": Family((DEEPSEEK,), latent_attention=True),
    "glm4_moe": Family((DEEPSEEK,)),
    **dict.fromkeys(DENSE_FAMILIES, Family()),
}

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_SETTINGS = ("conv_kernel", "mamba_d_conv", "state_size", "lru_width", "rescale_every")


def family_of(config: PreTrainedConfig) -> Family:
    """Raises ValueError, with the cause, for a model that the decoder cannot run."""
    name = config.model_type
    text = config.get_text_config()
    others = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if name not in FAMILIES:
        stateful = [kind for kind in others if "sparse" not in kind and "chunked" not in kind]
        if stateful or any(hasattr(text, setting) for setting in _RECURRENT_SETTINGS):
            raise ValueError(
                f"{name} has {', '.join(sorted(stateful)) or 'recurrent'} layers, whose state "
                f"cannot be rewound after a rejected draft"
            )
        raise ValueError(f"model_type {name!r} is not supported; use one of {', '.join(FAMILIES)}")
    if others:
        raise ValueError(f"the state of {', '.join(sorted(others))} layers cannot be rewound")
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
    return FAMILIES[name]


def sliding_window(config: PreTrainedConfig) -> int | None:
    """The length up to which every layer attends to the whole sequence; None for any length."""
    layer_types = getattr(config, "layer_types", None)
    slides = layer_types is None or "sliding_attention" in layer_types
    return getattr(config, "sliding_window", None) if slides else None
