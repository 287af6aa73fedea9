"""Tiny Gemma checkpoints and assistants. transformers writes them, under the released names."""

import copy
import functools
import json
import tempfile
from pathlib import Path

import torch
from checkpoints import PROMPTS, VOCABULARY, WIDTH, plain
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

WINDOW, COUNT = 5, 20
IMAGE_ID, VIDEO_ID, AUDIO_ID = 92, 93, 94


def _layers(pattern):
    names = {"s": "sliding_attention", "f": "full_attention"}
    return {"num_hidden_layers": len(pattern), "layer_types": [names[each] for each in pattern]}


TEXT = _layers("ssf") | {
    "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 96, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": WINDOW,
    "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
_GEMMA3 = TEXT | {
    "query_pre_attn_scalar": 12,
    "rope_local_base_freq": 100,
    "rope_theta": 5000,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
# Logits have a deviation of about 1, so this cap bends them as 30 does a release's.
GEMMA4 = TEXT | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
_SMALL = GEMMA4 | _layers("ssfssf") | {
    "num_kv_shared_layers": 3, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}  # fmt: skip
_LARGE = GEMMA4 | {
    "attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}  # fmt: skip
EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_TOWER = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2,
    "patch_size": 2,
}  # fmt: skip
VISION = {
    "gemma3": _TOWER | {"model_type": "siglip_vision_model", "image_size": 12},
    "gemma4": _TOWER | {
        "num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2,
        "position_embedding_size": 16,
    },
    "gemma4_unified": {
        "patch_size": 2, "pooling_kernel_size": 1, "mm_embed_dim": 16, "mm_posemb_size": 16,
        "output_proj_dims": 16,
    },
}  # fmt: skip
PLACEHOLDERS = {"image_token_id": IMAGE_ID, "video_token_id": VIDEO_ID, "audio_token_id": AUDIO_ID}


def _whole(model_type, text, **settings):
    own = {"text_config": text, "vision_config": VISION[model_type]}
    return {"model_type": model_type} | own | (settings or PLACEHOLDERS)


CONFIGS = {
    "gemma3_text": _GEMMA3 | {"model_type": "gemma3_text", "final_logit_softcapping": 3.0},
    # transformers' whole model does not apply its text model's cap.
    "gemma3": _whole(
        "gemma3", _GEMMA3 | {"final_logit_softcapping": 3.0}, image_token_index=IMAGE_ID,
        mm_tokens_per_image=9,
    ),
    "E2B": _whole("gemma4", _SMALL),
    "12B": _whole("gemma4_unified", _LARGE),
    "26B": _whole("gemma4", _LARGE | EXPERTS | {"enable_moe_block": True}),
    "31B": _whole("gemma4", _LARGE),
    "gemma4_text": _SMALL | {"model_type": "gemma4_text"},
    "gemma4_unified_text": _LARGE | {"model_type": "gemma4_unified_text"},
}  # fmt: skip
_ROOT = tempfile.TemporaryDirectory()


def _values(name, shape, generator, is_gemma3):
    if name.endswith("token_ordering"):
        return torch.randperm(shape[0], generator=generator)
    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return noise / shape[-1] ** 0.5
    if name.endswith(("q_norm.weight", "k_norm.weight")) and not is_gemma3:
        return 0.6 + noise / 8  # Gemma 4 has no other scale on its attention.
    # With a tied head and a final norm near 1, the text would repeat one token.
    factors = noise if name.endswith("model.norm.weight") else 1 + noise / 4
    return factors - int(is_gemma3)  # Gemma 3's norms add 1 to their weights.


def write(settings, folder=None):
    """Returns the folder, which has these settings as they are and random weights in fp32."""
    folder = folder or Path(tempfile.mkdtemp(dir=_ROOT.name))
    config = CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]):
        AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    generator, is_gemma3 = torch.Generator().manual_seed(0), "gemma3" in settings["model_type"]
    tensors = {
        name: _values(name, tensor.shape, generator, is_gemma3)
        for name, tensor in sorted(load_file(folder / "model.safetensors").items())
    }
    text = config.get_text_config()
    if "text_config" in settings and "assistant" not in settings["model_type"]:
        # The releases also store what a shared layer would have made its keys and values with.
        for back in range(getattr(text, "num_kv_shared_layers", 0)):
            prefix = f"model.language_model.layers.{text.num_hidden_layers - 1 - back}.self_attn"
            tensors |= {
                f"{prefix}.{n}.weight": torch.ones(2) for n in ("k_proj", "v_proj", "k_norm")
            }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").unlink()
    return folder


@functools.cache
def gemma(name):
    """Shared between tests, so not to be changed."""
    return write(CONFIGS[name])


def assistant_config(name, clustered=False):
    model = CONFIGS[name]
    text = model["text_config"] | _layers("ssf") | {
        "model_type": f"{model['model_type']}_text", "hidden_size": 32, "num_attention_heads": 2,
        "num_kv_shared_layers": 3, "final_logit_softcapping": None, "enable_moe_block": False,
        "use_double_wide_mlp": False, "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0, "use_bidirectional_attention": None,
    }  # fmt: skip
    return {
        "model_type": f"{model['model_type']}_assistant", "text_config": text,
        "backbone_hidden_size": WIDTH, "use_ordered_embeddings": clustered, "num_centroids": 12,
        "centroid_intermediate_top_k": 3,
    }  # fmt: skip


@functools.cache
def assistant(name, clustered=False):
    return write(assistant_config(name, clustered))


@functools.cache
def reference(folder):
    """transformers' own model on the CPU, which is not to be changed."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@functools.cache
def texts(folder):
    return [plain(reference(folder), prompt, COUNT, eos_token_id=None) for prompt in PROMPTS]
