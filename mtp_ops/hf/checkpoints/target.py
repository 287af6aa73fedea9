"""Builds the transformers model of a folder, and loads its weights."""

import re
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import logging

from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import GENERATION_FILE, Folder
from mtp_ops.hf.checkpoints.parts import Part
from mtp_ops.hf.drafters.mtp_weights import find_modules
from mtp_ops.hf.families import Family, family_of, text_config
from mtp_ops.hf.sharding import Sharding
from mtp_ops.layers.quantization.linear import is_quantized
from mtp_ops.layers.quantization.registry import check_declared
from mtp_ops.layers.quantization.stored_layer import FLOAT_DTYPES

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# No causal LM reads these: tables that older releases stored, and heads for other tasks.
_UNUSED = re.compile(r"(.*\.)?(rotary_emb\..*|position_ids)|(v_head|score)\..*")


def family_in(folder: Folder) -> Family:
    """Raises, with the cause, if the folder holds no model that the decoder can run."""
    family_of(folder.config)
    check_declared(folder.source, folder.quantization)
    return folder.family


def _generation_config(folder: Folder) -> GenerationConfig:
    """transformers would pass over a file that it cannot parse, and so lose its stop ids."""
    if not folder.has_file(GENERATION_FILE):
        return GenerationConfig.from_model_config(dict(folder.settings))
    settings = folder.read_json(GENERATION_FILE)
    try:
        return GenerationConfig.from_dict(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{GENERATION_FILE} in {folder.source} is not valid: {error}") from error


def blank_model(folder: Folder, dtype: torch.dtype) -> PreTrainedModel:
    """Builds the folder's model on the meta device, without any encoders."""
    config = folder.model_config()
    config.name_or_path = folder.source
    config._commit_hash = folder.commit()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.generation_config = _generation_config(folder)
    # transformers' own loader leaves these, and its generate(use_mtp=True) reads them.
    model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
    if model.config.model_type != folder.config.model_type:
        model.model.get_image_features = model.model.get_video_features = _refuse_encoding
        model.model.get_audio_features = _refuse_encoding
    return model.eval()


def _refuse_encoding(
    pixel_values: object = None, pixel_values_videos: object = None, *_: object, **__: object
) -> None:
    """``generate`` passes an encoder only the inputs that it names."""
    raise ValueError(
        "the model was loaded without its encoders; load the whole model with transformers, and "
        "pass it to SpeculativeDecoder(model, config)"
    )


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """Returns the embedding's dtype, since norms may be kept in fp32 and projections quantised."""
    names = [checkpoint.spelling_of(name) for name in (_EMBEDDING, _HEAD)]
    dtypes = (checkpoint.stored_dtype(name) for name in names if name in checkpoint.files)
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), None)


def stored_weights(checkpoint: Checkpoint, model: PreTrainedModel, family: Family) -> weights.Fill:
    """Checks the headers: the model must find all of its tensors, and use all that are there."""
    checkpoint.open_shards()
    names = {name: checkpoint.spelling_of(name) for name in model.state_dict()}
    if model.config.tie_word_embeddings:
        embedding = f"{_trunk_path(model)}.embed_tokens.weight"
        for name, other in ((_HEAD, embedding), (embedding, _HEAD)):
            if names[name] not in checkpoint.weights and names[other] in checkpoint.weights:
                names[name] = names[other]
    others = tuple(prefix for _, prefix in find_modules(checkpoint, family))
    others += family.multimodal.encoders if family.multimodal else ()
    unused = family.unused_weights(text_config(model))
    own = [n for n in checkpoint.weights if not (n.startswith(others) or _UNUSED.fullmatch(n))]
    fill = weights.Stored(checkpoint, names.__getitem__)
    fill.check("model", model.state_dict(), [n for n in own if not any(p in n for p in unused)])
    return fill


def _trunk_path(model: PreTrainedModel) -> str:
    trunk = model.get_decoder()
    return next(path for path, part in model.named_modules() if part is trunk)


def beside_layers(trunk: nn.Module) -> dict[str, nn.Module]:
    """Returns the trunk's other parts by name: embeddings, norms and the like."""
    return {name: part for name, part in trunk.named_children() if name != "layers"}


def random_weights(folder: Folder) -> weights.Random:
    """A multimodal release's config names the layers as they lie within its text model."""

    def spellings(name: str) -> list[str]:
        trunks = "model.language_model.", "language_model.model."
        return [name, *(name.replace("model.", trunk, 1) for trunk in trunks)]

    return weights.Random(check_declared(folder.source, folder.quantization), spellings)


def materialise(
    model: PreTrainedModel,
    fill: weights.Fill,
    device: torch.device,
    sharding: Sharding,
    quantization: str | None,
) -> None:
    """Gives a blank model this rank's part of its weights."""
    trunk, dtype, cutter = model.get_decoder(), model.dtype, sharding.cutter(model.config)
    head_parts = sharding.head_parts(model.lm_head)
    weights.materialise(model.lm_head, fill, model, dtype, device, "lm_head.", None, head_parts)
    path = _trunk_path(model)
    for name, part in beside_layers(trunk).items():
        weights.materialise(part, fill, model, dtype, device, f"{path}.{name}.")
    _tie_head(model, isinstance(fill, weights.Random), head_parts.get("weight"))
    model.lm_head = sharding.finish_head(model.lm_head)
    for index, layer in enumerate(logging.tqdm(trunk.layers, desc="Loading layers")):
        prefix = f"{path}.layers.{index}."
        parts = cutter.parts(layer, weights.packs_any(layer, fill, prefix, quantization))
        weights.materialise(layer, fill, model, dtype, device, prefix, quantization, parts)
        cutter.finish(layer)
    _compute_buffers(trunk, device)
    # Without this mark, transformers' post_init would draw these weights anew.
    for loaded in (*model.modules(), *model.parameters(), *model.buffers()):
        loaded._is_hf_initialized = True
    if is_quantized(model):
        model.save_pretrained = _refuse_packed_layout
    sharding.finish_model(model, fill)


def _compute_buffers(trunk: Any, device: torch.device) -> None:
    """Checkpoints store neither the rotary frequencies nor an embedding's scale."""
    trunk.rotary_emb = type(trunk.rotary_emb)(trunk.config).to(device).eval()
    for part in trunk.children():
        if (scale := getattr(part, "scalar_embed_scale", None)) is not None:
            part.embed_scale = torch.tensor(scale, dtype=part.embed_scale.dtype, device=device)


def _tie_head(model: PreTrainedModel, is_random: bool, part: Part | None) -> None:
    """As in transformers, a head that was stored with other values is not tied. Nor is a part."""
    head, table = model.lm_head, model.get_decoder().embed_tokens.weight
    if model.config.tie_word_embeddings:
        if part is None and (is_random or torch.equal(head.weight, table)):
            head.weight = table
            return
        if part is not None and is_random:
            head.weight.detach().copy_(table.detach()[part.rows])
    model.config.tie_word_embeddings = text_config(model).tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _refuse_packed_layout(*_: object, **__: object) -> None:
    """Saving here would need the model, and such a cycle would keep its memory after a ``del``."""
    raise RuntimeError(
        "transformers cannot save this model's quantised weights; call the decoder's "
        "save_pretrained, or a PeftModel's for an adapter"
    )
