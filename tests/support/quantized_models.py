"""Decoders with quantised layers, and their twins with the dequantised weights."""

import itertools

import torch
from checkpoints import PROMPTS, plain
from quantized import random_matrix

from mtp_ops import PackedWeight, SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.checkpoints.compressing import weights_of
from mtp_ops.layers.quantization.experts import QuantizedExperts
from mtp_ops.layers.quantization.linear import QuantizedLinear

COUNT = 5


def load_as(quantization, folder, device="cpu", compile=False, config=None, **options):
    return SpeculativeDecoder.from_pretrained(
        folder, config or SpeculativeConfig(max_draft_len=3), device=device, compile=compile,
        quantization=quantization, prefill_chunk_size=16, **options,
    )  # fmt: skip


def parts_of(decoder):
    return torch.nn.ModuleList([decoder.model, *decoder.mtp_modules])


def with_random_codes(folder, kinds, device="cpu", **options):
    """Gives the linears random matrices of these kinds in turn. Experts are in int4."""
    decoder, kinds = load_as("int4", folder, device, **options), itertools.cycle(kinds)
    parts = parts_of(decoder)
    for path, layer in list(parts.named_modules()):
        if isinstance(layer, QuantizedLinear):
            packed = PackedWeight.pack(random_matrix(next(kinds), *layer.weight.shape, device))
            parts.set_submodule(path, QuantizedLinear(packed, layer.bias, layer.weight.dtype))
    return decoder


def dequantized_twin(decoder, folder):
    """Loads the folder of floats that the decoder came from, and gives it the decoder's weights."""
    twin = load_as(None, folder, decoder.model.device, config=decoder.config)
    parts = parts_of(twin)
    for path, layer in parts_of(decoder).named_modules():
        if isinstance(layer, QuantizedLinear):
            parts.get_submodule(path).weight.copy_(layer.packed.dequantize())
        elif isinstance(layer, QuantizedExperts):
            stacks = parts.get_submodule(path)
            gates, ups = stacks.gate_up_proj.chunk(2, dim=1)
            places = {"gate_proj": gates, "up_proj": ups, "down_proj": stacks.down_proj}
            for name, packed in layer.packed_weights().items():
                expert, projection = name.split(".")
                places[projection][int(expert)] = packed.dequantize()
    return twin


def assert_same_weights(first, second):
    """They must be equal bit for bit, and packed in the same places."""
    first, second = (weights_of(parts_of(each)) for each in (first, second))
    assert first.keys() == second.keys()
    for name, weight in first.items():
        pair = weight, second[name]
        if isinstance(weight, PackedWeight):
            assert isinstance(second[name], PackedWeight), name
            pair = [each.dequantize() for each in pair]
        assert torch.equal(*pair), name


def texts_of(model, **settings):
    return [plain(model, prompt, COUNT, **settings) for prompt in PROMPTS]


def tokens_of(decoder):
    return decoder.generate(PROMPTS, COUNT).tokens
