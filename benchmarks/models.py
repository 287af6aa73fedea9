"""The models that the benchmarks time, with random weights."""

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.drafters.source import DRAFTER_FOLDER


def _qwen3_5(layers: int, tied: bool = False, **sizes: int) -> dict[str, Any]:
    kind, name = ("qwen3_5_moe", "Qwen3_5Moe") if "num_experts" in sizes else ("qwen3_5", "Qwen3_5")
    rope = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
    text = {
        "model_type": f"{kind}_text",
        "vocab_size": 248320,
        "num_hidden_layers": layers,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * (layers // 4),
        "head_dim": 256,
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "tie_word_embeddings": tied,
        "dtype": "bfloat16",
    }
    outer: dict[str, Any] = {
        "model_type": kind,
        "architectures": [f"{name}ForConditionalGeneration"],
    }
    outer["vision_config"] = {
        "out_hidden_size": sizes["hidden_size"],
        "deepstack_visual_indexes": [],
    }
    return outer | {"text_config": text | sizes, "tie_word_embeddings": tied}


def _gemma4(layers: int, **sizes: int) -> dict[str, Any]:
    full = {"rope_type": "proportional", "rope_theta": 10**6, "partial_rotary_factor": 0.25}
    sliding = {"rope_type": "default", "rope_theta": 10**4}
    return sizes | {
        "model_type": "gemma4_text",
        "architectures": ["Gemma4ForCausalLM"],
        "vocab_size": 262144,
        "num_hidden_layers": layers,
        "layer_types": [*["sliding_attention"] * 5, "full_attention"] * (layers // 6),
        "head_dim": 256,
        "global_head_dim": 512,
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }


def _assistant(model: dict[str, Any], clustered: bool, **sizes: int) -> dict[str, Any]:
    text = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 4,
        "layer_types": model["layer_types"][-4:],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
    }
    return {
        "model_type": "gemma4_assistant",
        "architectures": ["Gemma4AssistantForCausalLM"],
        "backbone_hidden_size": model["hidden_size"],
        "use_ordered_embeddings": clustered,
        "num_centroids": 2048,
        "centroid_intermediate_top_k": 32,
        "text_config": model | text | sizes,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    }


_QWEN3_8B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
}
_GEMMA4_31B = _gemma4(
    60, hidden_size=5376, intermediate_size=21504, num_attention_heads=32, num_key_value_heads=16,
    num_global_key_value_heads=4, attention_k_eq_v=True, sliding_window=1024,
    hidden_size_per_layer_input=0,
)  # fmt: skip
_GEMMA4_E4B = _gemma4(
    42, hidden_size=2560, intermediate_size=10240, num_attention_heads=8, num_key_value_heads=2,
    sliding_window=512, hidden_size_per_layer_input=256, num_kv_shared_layers=18,
)  # fmt: skip


class SeparateDrafter(NamedTuple):
    drafts: int
    vllm_method: str
    settings: dict[str, Any]


# The other models get an MTP layer, which makes three drafts.
DRAFTERS = {
    "qwen3-8b-dflash": SeparateDrafter(15, "dflash", _QWEN3_8B | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 5,
        "num_target_layers": 36,
        "block_size": 16,
        "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
        "dtype": "bfloat16",
    }),
    # These have the widths of the released assistants of 26B-A4B and of E2B.
    "gemma-4-31b": SeparateDrafter(4, "mtp", _assistant(
        _GEMMA4_31B, clustered=False, hidden_size=1024, intermediate_size=8192,
    )),
    "gemma-4-e4b": SeparateDrafter(4, "mtp", _assistant(
        _GEMMA4_E4B, clustered=True, hidden_size=256, intermediate_size=2048, num_attention_heads=4,
    )),
}  # fmt: skip

# What matters of each release's config.json. transformers' defaults are the rest.
CONFIGS: dict[str, dict[str, Any]] = {
    "mimo-7b": {
        "model_type": "mimo",
        "vocab_size": 151680,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rope_theta": 640000,
        "rms_norm_eps": 1e-5,
    },
    # MiMo's layout, with the sizes of Qwen2.5-1.5B.
    "dense-1.5b": {
        "model_type": "mimo",
        "vocab_size": 151680,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "rope_theta": 640000,
        "rms_norm_eps": 1e-5,
    },
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
    "qwen3-8b-dflash": _QWEN3_8B,
    "gemma-4-31b": _GEMMA4_31B,
    "gemma-4-e4b": _GEMMA4_E4B,
    # vLLM also reads keys that transformers has no default for.
    "glm-4.7-flash": {
        "model_type": "glm4_moe_lite",
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "topk_method": "noaux_tc",
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 1.0,
        "rope_theta": 1000000,
    },
    "qwen3.5-0.8b": _qwen3_5(
        24, tied=True, hidden_size=1024, intermediate_size=3584, num_attention_heads=8,
        num_key_value_heads=2, linear_num_value_heads=16,
    ),
    "qwen3.5-9b": _qwen3_5(
        32, hidden_size=4096, intermediate_size=12288, num_attention_heads=16,
        num_key_value_heads=4, linear_num_value_heads=32,
    ),
    # Qwen3.8-27B has this shape too.
    "qwen3.5-27b": _qwen3_5(
        64, hidden_size=5120, intermediate_size=17408, num_attention_heads=24,
        num_key_value_heads=4, linear_num_value_heads=48,
    ),
    "qwen3.5-35b-a3b": _qwen3_5(
        40, hidden_size=2048, num_attention_heads=16, num_key_value_heads=2,
        linear_num_value_heads=32, num_experts=256, num_experts_per_tok=8,
        moe_intermediate_size=512, shared_expert_intermediate_size=512,
    ),
    "llama-3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    # Its real widths, with 4 of 61 layers and 32 of 256 experts.
    "deepseek-v3-cut": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 32,
    },
}  # fmt: skip

# A name can end in one of these. As in releases, only FP8 covers the MTP layer.
_INT4_WEIGHTS = {
    "num_bits": 4,
    "type": "int",
    "symmetric": True,
    "strategy": "group",
    "group_size": 128,
}
QUANTIZATIONS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head", "re:.*mtp.*"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS}},
    },
}


def settings_of(model: str) -> dict[str, Any]:
    """Of a name in ``CONFIGS``, perhaps with a suffix such as ``-int4``, or of a folder."""
    base, _, suffix = model.rpartition("-")
    if base in CONFIGS and suffix in QUANTIZATIONS:
        return settings_of(base) | {"quantization_config": QUANTIZATIONS[suffix]}
    if model in CONFIGS:
        heads = int(model not in DRAFTERS)
        return CONFIGS[model] | {"num_nextn_predict_layers": heads, "dtype": "bfloat16"}
    return json.loads(Path(model, "config.json").read_bytes())


def first_layers(model: str, count: int) -> dict[str, Any]:
    """Returns the changes to its settings that keep so many layers."""
    settings = settings_of(model)
    text = settings.get("text_config", settings)
    changes: dict[str, Any] = {"num_hidden_layers": count}
    if "layer_types" in text:
        changes["layer_types"] = text["layer_types"][:count]
    return changes if text is settings else {"text_config": text | changes}


def drafts_of(model: str) -> int:
    return DRAFTERS[model].drafts if model in DRAFTERS else 3


def write_configs(model: str, folder: Path, **changes: Any) -> None:
    """Makes a folder that loads with ``load_format="dummy"``."""
    (folder / "config.json").write_text(json.dumps(settings_of(model) | changes))
    if model in DRAFTERS:
        (folder / DRAFTER_FOLDER).mkdir()
        (folder / DRAFTER_FOLDER / "config.json").write_text(json.dumps(DRAFTERS[model].settings))


def allow_low_acceptance() -> None:
    """Random weights reject their drafts, which is no reason for a warning here."""
    warnings.filterwarnings("ignore", "Draft acceptance is near zero")


def check_captured(decoder: SpeculativeDecoder) -> None:
    graphs = decoder._engine().runner.graph_cache.graphs
    assert any(key[0] == "step" for key in graphs), "no step was captured"


def load(model: str, *, stored: bool = False, **changes: int) -> tuple[Any, Any]:
    """The transformers model and its drafter. Only ``stored`` reads a folder's weights."""
    torch.cuda.empty_cache()  # or weights would be carved from a free block, and keep it reserved
    if stored:
        decoder = SpeculativeDecoder.from_pretrained(model, SpeculativeConfig())
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_configs(model, Path(folder), **changes)
            decoder = SpeculativeDecoder.from_pretrained(
                folder, SpeculativeConfig(), load_format="dummy"
            )
    decoder.model.generation_config.eos_token_id = None  # so that every reply runs to its limit
    return decoder.model, decoder.mtp_modules[0]
