"""Writes tiny layers with each format's own library, so that the tests need none of them.

Run it where the packages in LIBRARIES can be imported. A case has three square layers, from which
the tests build models, and one of odd sizes and extreme scales. To keep the files small, a layer
has only the ``product`` of what its library dequantises with the columns of ``probe``.
"""

import importlib.metadata
import importlib.util
import json
import sys
import types
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

LIBRARIES = [
    "transformers", "compressed-tensors", "nvidia-modelopt", "autoawq", "auto-gptq", "gptqmodel",
]  # fmt: skip
FOLDER, WIDTH, GROUP = Path(__file__).parent, 32, 16


def transformers_fp8(weight, **extras):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(8, GROUP), **extras)
    quantizer = types.SimpleNamespace(quantization_config=config)
    parts = Fp8Quantize(quantizer).convert({"layer.weight": [weight]})
    parts = {name.removeprefix("layer."): tensor for name, tensor in parts.items()}
    codes, scales = parts["weight"], parts["weight_scale_inv"]
    floats = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return config.to_dict(), parts, floats


def compressed_tensors(weight, packing, **arguments):
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    given = library.QuantizationArgs(**arguments)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=given, format=packing)
    height, width = {
        "tensor": weight.shape, "channel": (1, weight.shape[1]), "block": given.block_structure,
    }.get(given.strategy, (1, given.group_size))  # fmt: skip
    tiles = [band.split(width, 1) for band in weight.split(height)]
    low, high = (torch.tensor([[f(t) for t in ts] for ts in tiles]) for f in (torch.min, torch.max))
    if given.strategy == "tensor":
        low, high = low[0], high[0]
    state = {"weight": weight}
    if given.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales = calculate_qparams(low, high, given, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = scales
    compressor = BaseCompressor.get_value_from_registry(packing)
    parts = compressor.compress(state, scheme)
    config = library.QuantizationConfig(
        config_groups={"group_0": scheme}, format=packing, ignore=["lm_head"]
    )
    return config.model_dump(mode="json"), parts, compressor.decompress(parts, scheme)["weight"]


def modelopt(weight, algorithm):
    from modelopt.torch.export import quant_utils as library
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    own = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    if algorithm == "NVFP4":
        own["group_size"] = GROUP
        packed, scales, overall = NVFP4QTensor.quantize(weight, GROUP)
        codes = library.to_quantized_weight(weight, scales, "nvfp4", overall, GROUP)
        parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}
        floats = packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: GROUP})
    else:
        scale = weight.abs().max() / 448
        parts = {"weight": library.to_quantized_weight(weight, scale, "fp8"), "weight_scale": scale}
        floats = library.from_quantized_weight(parts["weight"], scale, "fp8", torch.float32)
    parts["input_scale"] = torch.tensor(0.25)
    return convert_hf_quant_config_format({"quantization": own}), parts, floats


def on_a_grid(weight, groups, symmetric, least_zero=0):
    """These packers take a linear whose weights are already rounded, with its scales and zeros."""
    count = int(groups.max()) + 1
    sizes = torch.stack([weight[:, groups == each].abs().amax(1) for each in range(count)], 1)
    scales = (sizes / 8).clamp(2**-24, 4000).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, least_zero, 16)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    linear = nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def skip_initializer(package):
    """These archived packages import names that transformers has dropped. Their packers do not."""
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if spec:
        sys.modules[package] = importlib.util.module_from_spec(spec)


def autoawq(weight):
    skip_initializer("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = on_a_grid(weight, torch.arange(weight.shape[1]) // GROUP, False)
    layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    floats = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP).T
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
    return config | {"version": "gemm"}, layer.state_dict(), floats


def groups_of(weight, group_size, desc_act):
    columns = weight.shape[1]
    places = torch.randperm(columns) if desc_act else torch.arange(columns)
    return (places // (columns if group_size == -1 else group_size)).int()


def auto_gptq(weight):
    skip_initializer("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    groups = groups_of(weight, GROUP, True)
    layer = QuantLinear(4, GROUP, *weight.shape[::-1], False)
    # This packer spoils the rest of a word after a zero point of 0.
    layer.pack(*on_a_grid(weight, groups, False, least_zero=1), groups)
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
    floats = layer.half()(torch.eye(weight.shape[1]).half()).T
    return config | {"desc_act": True}, layer.state_dict(), floats


def gptqmodel(weight, version, group_size=GROUP, sym=False, desc_act=False):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import FORMAT, QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": 4, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config = QuantizeConfig(**settings, format=FORMAT(version), offload_to_disk=False)
    groups = groups_of(weight, group_size, desc_act)
    layer = TorchLinear(**settings, in_features=weight.shape[1], out_features=len(weight))
    layer.pack_original(*on_a_grid(weight, groups, sym), groups)
    layer.optimize = lambda: None  # It would compile the layer.
    layer.post_init()
    floats = layer.dequantize_weight().T
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, config)
    return {k: v for k, v in config.to_dict().items() if k != "meta"}, layer.state_dict(), floats


float8 = partial(compressed_tensors, packing="float-quantized", num_bits=8, type="float")
int4 = partial(compressed_tensors, packing="pack-quantized", num_bits=4, type="int")
nvfp4 = partial(
    compressed_tensors, packing="nvfp4-pack-quantized", num_bits=4, type="float",
    strategy="tensor_group", group_size=GROUP, scale_dtype=torch.float8_e4m3fn,
    zp_dtype=torch.float8_e4m3fn,
)  # fmt: skip
# Each has its writer, and the oddest shape that this takes.
CASES = {
    "fp8 block": (transformers_fp8, (24, 48)),
    "fp8 ue8m0": (partial(transformers_fp8, scale_fmt="ue8m0"), (24, 48)),
    "compressed fp8 tensor": (partial(float8, strategy="tensor"), (7, 37)),
    "compressed fp8 channel": (partial(float8, strategy="channel"), (7, 37)),
    "compressed fp8 group": (partial(float8, strategy="group", group_size=GROUP), (7, 48)),
    "compressed fp8 block": (partial(float8, strategy="block", block_structure=[8, 16]), (11, 37)),
    "compressed int4": (partial(int4, strategy="group", group_size=GROUP), (11, 48)),
    "compressed int4 zeros": (partial(int4, group_size=GROUP, symmetric=False), (11, 48)),
    "compressed int4 channel": (partial(int4, strategy="channel", symmetric=False), (11, 37)),
    "compressed nvfp4": (nvfp4, (11, 48)),
    "modelopt nvfp4": (partial(modelopt, algorithm="NVFP4"), (11, 48)),
    "modelopt fp8": (partial(modelopt, algorithm="FP8"), (7, 37)),
    "awq": (autoawq, (32, 48)),
    "auto-gptq shuffled": (auto_gptq, (32, 96)),
    "gptq": (partial(gptqmodel, version="gptq", sym=True), (32, 96)),
    "gptq shuffled": (partial(gptqmodel, version="gptq", desc_act=True), (32, 96)),
    "gptq v2 one group": (partial(gptqmodel, version="gptq_v2", group_size=-1), (32, 96)),
}


def extreme(rows, columns):
    """The rows' sizes span all that fp16 holds, and one row is zero."""
    weight = torch.randn(rows, columns) * torch.logspace(-7, 3.5, rows)[:, None]
    weight[1] = 0
    return weight


@torch.no_grad()
def main():
    torch.manual_seed(0)
    tensors, cases = {"probe": torch.randn(96, 1)}, {}
    for case, (write, shape) in CASES.items():
        weights = {name: torch.randn(WIDTH, WIDTH) * WIDTH**-0.5 for name in "abc"}
        for layer, weight in (weights | {"odd": extreme(*shape)}).items():
            settings, parts, floats = write(weight)
            assert floats.shape == weight.shape
            parts = {**parts, "product": floats.float() @ tensors["probe"][: weight.shape[1]]}
            tensors |= {f"{case}/{layer}/{p}": t.contiguous().clone() for p, t in parts.items()}
        cases[case] = {"dtype": str(floats.dtype).removeprefix("torch."), "settings": settings}
    versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
    save_file(tensors, FOLDER / "layers.safetensors")
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in cases.items())
    text = f'{{"versions": {json.dumps(versions)},\n "cases": {{\n{lines}\n}}}}\n'
    (FOLDER / "cases.json").write_text(text)


if __name__ == "__main__":
    main()
