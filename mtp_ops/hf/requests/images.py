"""Prompts with images. The model's own vision tower and ``generate`` give their inputs."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtp_ops.engine.request import PromptImages
from mtp_ops.hf.families import family_of, text_config
from mtp_ops.runtime.checksum import checksum

TYPE_IDS = ("mm_token_type_ids", "token_type_ids")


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
    family = family_of(model.config)
    whole = family.multimodal
    assert whole is not None
    kinds = {family.attention_in_images(text_config(model), slides) for slides in (False, True)}
    is_two_way, has_axes = kinds != {"causal"}, whole.position_axes > 1
    pixels, positions = inputs["pixel_values"], inputs["position_ids"]
    lacks_types = inputs.get(whole.type_ids) is None
    if (lacks_types and (is_two_way or has_axes)) or (has_axes and positions.dim() != 3):
        raise ValueError(f"images need {whole.type_ids}; pass the processor's whole output")
    positions = positions[-whole.position_axes :] if has_axes else positions[None]
    if isinstance(pixels, Tensor):
        with torch.no_grad():
            pixels = model.get_image_features(
                *map(inputs.get, whole.image_inputs), return_dict=True
            )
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
    runs: list[list[range]] = [[] for _ in input_ids]
    if is_two_way:
        is_marked = inputs[whole.type_ids].to(is_text.device).bool() & is_text
        runs = [_runs(row[kept]) for row, kept in zip(is_image, is_text, strict=True)]
        sizes = [len(run) for row in runs for run in row]
        if not torch.equal(is_marked, is_image) or sizes != [*map(len, encoded)]:
            raise ValueError(
                f"each image needs one unbroken run of image tokens, apart from other images, and "
                f"{whole.type_ids} must mark just those; pass the processor's output as it is"
            )

    results = []
    for row, own_embeds in enumerate(embeds.split(counts)):
        kept = is_text[row]
        places = is_image[row, kept].nonzero()[:, 0].tolist()
        own_positions = list(map(tuple, positions[:, row, kept].T.tolist()))
        if len(set(own_positions[-1])) > 1:
            raise ValueError(f"prompts[{row}] ends inside an image")
        own_tags = dict(zip(places, tags, strict=False))
        tokens = enumerate(zip(input_ids[row, kept].tolist(), own_positions, strict=True))
        key_ids = [
            _key_id(token, place, axes, own_tags.get(place)) for place, (token, axes) in tokens
        ]
        results.append(PromptImages(places, own_embeds, own_positions, key_ids, runs[row]))
    return results


def _runs(flags: Tensor) -> list[range]:
    """Returns the places of each run of True."""
    edge = flags.new_zeros(1)
    bounds = flags.diff(prepend=edge, append=edge).nonzero()[:, 0].tolist()
    return list(map(range, bounds[::2], bounds[1::2]))


def _key_id(token: int, place: int, position: tuple[int, ...], image_tag: int | None) -> int:
    """Text before the first image keeps its ids, and so is shared with prompts that have none."""
    if image_tag is None and set(position) == {place}:
        return token
    return -1 - hash((token, image_tag or 0, *position)) % (2**63 - 1)
