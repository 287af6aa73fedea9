"""Gemma's images, whose tokens see each other in ways that differ between its variants."""

import inspect

import pytest
import torch
from checkpoints import PROMPTS
from engines import resumed_in, set_capture
from gemmas import AUDIO_ID, IMAGE_ID, VIDEO_ID, assistant, gemma
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText

from mtp_ops import SpeculativeConfig, SpeculativeDecoder

TEXT, SIDE = PROMPTS[2], 3  # An image has SIDE * SIDE tokens, which is more than the window.
VARIANTS = ["gemma3", "E2B", "12B", "31B"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def make_decoder(name, device, compile=False, **limits):
    model = AutoModelForImageTextToText.from_pretrained(gemma(name)).to(device)
    drafter = {"decoding_type": "NGram"}
    if name != "gemma3":
        drafter = {"speculative_model": assistant(name)}
    config = SpeculativeConfig(max_draft_len=2, **drafter)
    return SpeculativeDecoder(model, config, compile=compile, **limits)


def grid_of(name):
    """The places of an image's patches. A vision tower pools four into a token."""
    side = torch.arange(SIDE if name == "12B" else 2 * SIDE)
    return torch.cartesian_prod(side, side)


def image(name):
    return torch.rand(3, 12, 12) if name == "gemma3" else torch.rand(len(grid_of(name)), 12)


def inputs_of(name, device, *prompts):
    """A prompt is a list of texts and images."""
    images = [part for prompt in prompts for part in prompt if isinstance(part, torch.Tensor)]
    marked = [90, *[IMAGE_ID] * SIDE**2, 91]
    rows = [
        torch.tensor([t for part in prompt for t in (part if isinstance(part, list) else marked)])
        for prompt in prompts
    ]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    inputs["pixel_values"] = torch.stack(images)
    if name == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE_ID).int()
    else:
        inputs["mm_token_type_ids"] = (ids == IMAGE_ID).int()
        inputs["image_position_ids"] = grid_of(name).repeat(len(images), 1, 1)
    return {key: tensor.to(device) for key, tensor in inputs.items()}


def check(decoder, inputs, count=4):
    """Logits show a wrong mask, which a few tokens may not."""
    settings = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    ours = decoder.model.generate(**inputs, **settings, custom_generate=decoder)
    theirs = decoder.model.generate(**inputs, **settings)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)


def batch_of(name, device):
    first = [[5], image(name), [3, 4], image(name), [7]]
    return inputs_of(name, device, first, [PROMPTS[0]], [TEXT[:17], image(name), [6]])


@pytest.mark.compat
@pytest.mark.parametrize("name", ["gemma3", "E2B", "12B", slow("31B")])
def test_logits_are_transformers(capturing, device, name):
    """Chunks of 10 tokens would end inside the images."""
    check(set_capture(make_decoder(name, device, prefill_chunk_size=10)), batch_of(name, device))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_same_in_one_pass_and_with_hooks(device, name):
    decoder = make_decoder(name, device)
    check(decoder, batch_of(name, device))
    for layer in decoder.model.get_decoder().layers:
        layer.register_forward_hook(lambda module, args, output: output * 0.9)
    check(decoder, batch_of(name, device))


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_a_preempted_request_resumes(device, name):
    decoder = make_decoder(name, device, prefill_chunk_size=10, max_cache_tokens=128)
    resumed, inputs = resumed_in(decoder), batch_of(name, device) | {"max_new_tokens": 60}
    ours = decoder.model.generate(**inputs, custom_generate=decoder)
    assert torch.equal(ours, decoder.model.generate(**inputs))
    assert any(sequence.request.images for sequence in resumed)


@pytest.mark.slow
@pytest.mark.codegen_optional
def test_the_same_when_compiled(device):
    decoder, inputs = make_decoder("12B", device, compile=True), batch_of("12B", device)
    ours = decoder.model.generate(**inputs, max_new_tokens=8, custom_generate=decoder)
    assert torch.equal(ours, decoder.model.generate(**inputs, max_new_tokens=8))


@pytest.mark.parametrize(("name", "inside"), [("12B", 0), slow("E2B", 16)])
def test_prefix_reuse_tells_images_apart(device, name, inside):
    """The first block ends inside the image, so it is of no use alone if that is two-way."""
    decoder, first, cached = make_decoder(name, device), image(name), []
    for each, rest in [(first, TEXT), (first, TEXT), (first, [1, 2]), (image(name), TEXT)]:
        check(decoder, inputs_of(name, device, [TEXT[:12], each, rest[:14]]))
        cached.append(decoder.last_stats.cached_prompt_tokens)
    assert cached == [0, 32, inside, 0]


def test_what_cannot_run_is_named():
    decoder = make_decoder("31B", "cpu", prefill_chunk_size=8)
    inputs = inputs_of("31B", "cpu", [[5], image("31B"), [3]])
    pixels, grid = inputs["pixel_values"], inputs["image_position_ids"]

    def refused(message, **changes):
        given = {key: value for key, value in (inputs | changes).items() if value is not None}
        with pytest.raises(ValueError, match=message):
            decoder.model.generate(**given, max_new_tokens=2, custom_generate=decoder)

    refused("9 tokens that see one another, but prefill_chunk_size is 8")
    refused("images need mm_token_type_ids", mm_token_type_ids=None)
    refused("must mark just those", mm_token_type_ids=inputs["attention_mask"])
    inputs |= {"pixel_values": None, "image_position_ids": None}
    refused("marks tokens as other than text, but there are no images")
    ids = inputs["input_ids"]
    audio = {"input_features": torch.ones(1, 4, 8), "input_features_mask": torch.ones(1, 4).bool()}
    refused("model input input_features", input_ids=ids.where(ids != IMAGE_ID, AUDIO_ID), **audio)
    video = {"pixel_values_videos": pixels, "video_position_ids": grid}
    if "num_frames_per_video" in inspect.signature(decoder.model.forward).parameters:
        video["num_frames_per_video"] = torch.tensor([1])
    refused("input pixel_values_videos", input_ids=ids.where(ids != IMAGE_ID, VIDEO_ID), **video)
