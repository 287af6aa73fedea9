"""Prompts with images. The model's own vision tower and ``generate`` give their inputs."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtp_ops.engine.request import PromptImages
from mtp_ops.hf.families import family_of
from mtp_ops.runtime.checksum import checksum

TYPE_IDS = ("mm_token_type_ids", "token_type_ids")
_AXES = 3  # time, height and width


def inputs_of(model: Any) -> tuple[str, ...]:
    """Returns the names of the images' inputs, if the decoder runs this model on images."""
    whole = family_of(model.config).multimodal
    has_tower = getattr(model.config, "vision_config", None) is not None
    return whole.image_inputs if whole and has_tower else ()


def check_types(inputs: Mapping[str, Any]) -> None:
    """Some models let such tokens see later ones, even if no image comes with them."""
    for name in () if has_images(inputs) else TYPE_IDS:
        if inputs.get(name) is not None and inputs[name].any():
            raise ValueError(f"{name} marks tokens as other than text, but there are no images")


def has_images(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("pixel_values") is not None


def images_by_prompt(
    model: Any, input_ids: Tensor, is_text: Tensor, inputs: Mapping[str, Any]
) -> list[PromptImages]:
    """``is_text`` is False at padding. ``pixel_values`` may be the tower's output already."""
    pixels, positions = inputs["pixel_values"], inputs["position_ids"]
    if inputs.get("mm_token_type_ids") is None or positions.dim() != 3:
        raise ValueError("images need mm_token_type_ids; pass the processor's whole output")
    if isinstance(pixels, Tensor):
        with torch.no_grad():
            pixels = model.get_image_features(pixels, inputs["image_grid_thw"], return_dict=True)
    # A tag for each token tells its image from others. Its position then tells it from its fellows.
    encoded = list(pixels.pooler_output)
    tags = itertools.chain(*([int(checksum([image]), 16)] * len(image) for image in encoded))
    embeds = torch.cat(encoded).detach()
    is_image = (input_ids == model.config.image_token_id) & is_text
    counts = is_image.sum(1).tolist()
    if sum(counts) != len(embeds):
        raise ValueError(
            f"the prompts have {sum(counts)} image tokens, but their images give {len(embeds)}"
        )

    results = []
    for row, own_embeds in enumerate(embeds.split(counts)):
        kept = is_text[row]
        places = is_image[row, kept].nonzero()[:, 0].tolist()
        own_positions = list(map(tuple, positions[-_AXES:, row, kept].T.tolist()))
        if len(set(own_positions[-1])) > 1:
            raise ValueError(f"prompts[{row}] ends inside an image")
        own_tags = dict(zip(places, tags, strict=False))
        tokens = enumerate(zip(input_ids[row, kept].tolist(), own_positions, strict=True))
        key_ids = [
            _key_id(token, place, axes, own_tags.get(place)) for place, (token, axes) in tokens
        ]
        results.append(PromptImages(places, own_embeds, own_positions, key_ids))
    return results


def _key_id(token: int, place: int, position: tuple[int, ...], image_tag: int | None) -> int:
    """Text before the first image keeps its ids, and so is shared with prompts that have none."""
    if image_tag is None and set(position) == {place}:
        return token
    return -1 - hash((token, image_tag or 0, *position)) % (2**63 - 1)
