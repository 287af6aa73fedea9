"""Images reach the decoder through `custom_generate`, on a model with its vision tower."""

import pytest
import releases
import torch
from checkpoints import PROMPTS
from engines import set_capture
from releases import IMAGE_ID, VIDEO_ID
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText

from mtp_ops import SpeculativeDecoder

pytestmark = pytest.mark.compat
TEXT = PROMPTS[2]


@pytest.fixture
def make_decoder(capturing, device):
    def make(**limits):
        model = AutoModelForImageTextToText.from_pretrained(releases.release("qwen3_5")[0])
        return set_capture(SpeculativeDecoder(model.to(device), compile=False, **limits))

    return make


def image(height, width):
    """Its patches, and its grid. Four patches make a token."""
    return torch.randn(height * width, 24) * 3, [1, height, width]


def inputs_of(device, *prompts):
    """A prompt is a list of texts and images."""
    rows, images = [], [part for prompt in prompts for part in prompt if isinstance(part, tuple)]
    for prompt in prompts:
        ids = [
            [90, *[IMAGE_ID] * (len(p[0]) // 4), 91] if isinstance(p, tuple) else p for p in prompt
        ]
        rows.append(torch.tensor([token for part in ids for token in part]))
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    inputs = {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "mm_token_type_ids": (ids == IMAGE_ID).int(),
        "pixel_values": torch.cat([patches for patches, _ in images]),
        "image_grid_thw": torch.tensor([grid for _, grid in images]),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def checked_text(decoder, inputs, count=10):
    ours = decoder.model.generate(**inputs, max_new_tokens=count, custom_generate=decoder)
    assert torch.equal(ours, decoder.model.generate(**inputs, max_new_tokens=count))
    return ours[:, -count:].tolist()


@pytest.mark.parametrize("limits", [{}, {"prefill_chunk_size": 5, "max_cache_tokens": 110}])
def test_text_is_transformers(make_decoder, device, limits):
    """Under those limits, images are cut into chunks and a request is preempted."""
    prompts = [[5], image(8, 4), [3, 4], image(2, 6), [7]], [PROMPTS[0]], [image(6, 6), TEXT[:9]]
    checked_text(make_decoder(**limits), inputs_of(device, *prompts), 45)


def test_prefix_reuse_tells_images_apart(make_decoder, device):
    decoder, first, second = make_decoder(), image(4, 8), image(4, 8)
    turned = first[0], [1, 8, 4]
    texts, cached = [], []
    for each in (first, first, second, turned):
        texts += checked_text(decoder, inputs_of(device, [TEXT, each, TEXT]))
        cached.append(decoder.last_stats.cached_prompt_tokens)
    # The second image is the first to part from the known prompt, and leaves a snapshot there.
    assert cached == [0, 32, 0, 16]
    assert texts[0] != texts[2]

    decoder.model.model.visual.merger.linear_fc2.weight.data.neg_()
    checked_text(decoder, inputs_of(device, [TEXT, first, TEXT]))
    assert decoder.last_stats.cached_prompt_tokens == 16


@pytest.mark.parametrize("device", ["cpu"])
def test_what_cannot_run_is_named(make_decoder, device):
    decoder, inputs = make_decoder(), inputs_of(device, [[5], image(2, 2), [3]])

    def generate(**changes):
        decoder.model.generate(**inputs | changes, max_new_tokens=2, custom_generate=decoder)

    with pytest.raises(ValueError, match="prompts has 'pixel_values'"):
        decoder.generate(inputs)
    with pytest.raises(ValueError, match="images need mm_token_type_ids"):
        generate(mm_token_type_ids=None)
    with pytest.raises(ValueError, match="2 image tokens, but their images give 1"):
        generate(input_ids=torch.tensor([[5, 90, IMAGE_ID, 91, IMAGE_ID]]))
    video = {"pixel_values_videos": inputs.pop("pixel_values")}
    video |= {"video_grid_thw": inputs.pop("image_grid_thw")}
    with pytest.raises(ValueError, match="does not support the model input pixel_values_videos"):
        ids, kinds = torch.tensor([[5, 90, VIDEO_ID, 91, 3]]), 2 * inputs["mm_token_type_ids"]
        generate(input_ids=ids, mm_token_type_ids=kinds, **video)
