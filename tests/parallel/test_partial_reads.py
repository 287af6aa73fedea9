"""A rank reads, and builds, only its own part of the weights."""

import hashlib
import itertools
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ranks
import releases
import torch
from checkpoints import MTP, PROMPTS, checkpoint, edited
from safetensors.torch import load_file, save_file
from test_parallel_experts import written
from test_parallel_recurrence import everyones
from torch.utils._python_dispatch import TorchDispatchMode

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.checkpoints import tensor_file
from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import Folder

SHARED_HEAD = {"enable_attention_dp": True, "enable_lm_head_tp_in_adp": True}
MODES = {"tensor": {}, "data": SHARED_HEAD}
CUT = {
    "tensor": re.compile(
        r".*(lm_head|\.fc\.|(eh|gate|up|down|[qkvo]|_b|out|in)_proj|conv1d|A_log|dt_bias).*"
    ),
    "data": re.compile(r"lm_head.*|.*\.experts\..*"),
}  # fmt: skip
COPIES = re.compile(r"model\.layers\.2\.(embed_tokens|shared_head\.head)\..*")
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}


def loaded(mesh, folder, mode="tensor", **options):
    config = SpeculativeConfig(max_draft_len=2, **MODES[mode] if mesh else {})
    return SpeculativeDecoder.from_pretrained(
        folder, config, device="cpu", compile=False, device_mesh=mesh, **options
    )


def tensors_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def as_block_fp8(source, folder):
    """Stores the projections as DeepSeek-V3 does, with smaller blocks."""
    folder.mkdir()
    tensors = tensors_in(source)
    for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name]:
        grid = [-(-size // 16) for size in tensors[name].shape]
        tensors[f"{name}_scale_inv"] = (1 + torch.rand(grid)) / 96
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": BLOCK_FP8}))
    return folder


def test_any_part_of_a_tensor_is_read(tmp_path):
    whole = torch.arange(4 * 6 * 5).view(4, 6, 5)
    dtypes = torch.int32, torch.bfloat16, torch.float8_e4m3fn
    tensors = {str(dtype): whole.to(dtype) for dtype in dtypes}
    files = Checkpoint(
        Folder(str(edited(checkpoint("llama"), tmp_path, lambda t: t.update(tensors))), {})
    )
    spans = [
        [slice(0, size), slice(1, 3), slice(size - 1, size), slice(2, 2)] for size in whole.shape
    ]
    for (name, tensor), depth in itertools.product(tensors.items(), (1, 2, 3)):
        for index in itertools.product(*spans[:depth]):
            assert torch.equal(files.read(name, *index).float(), tensor[index].float())


class _Reads:
    """Counts the bytes that system calls return, and those that are copied out of mappings."""

    def __init__(self):
        self.mapped = 0

    def total(self):
        return int(Path("/proc/self/io").read_text().split()[1]) + self.mapped

    def __getattr__(self, name):
        return getattr(np, name)

    def ndarray(self, *arguments, **settings):
        view = np.ndarray(*arguments, **settings)
        self.mapped += view.nbytes
        return view


def _count_bytes(mesh, folders):
    tensor_file.np = reads = _Reads()
    read, counts = Checkpoint.read, {}

    def counting(self, name, *index):
        before, known = reads.total(), len(self._tensor_files)
        tensor = read(self, name, *index)
        # A file's first partial read also reads its header, and each count reads /proc.
        if len(self._tensor_files) == known:
            assert reads.total() - before < tensor.nbytes + 512, name
        counts[name] = counts.get(name, 0) + tensor.nbytes
        return tensor

    for folder, mode in itertools.product(folders, MODES):
        counts.clear()
        with mock.patch.object(Checkpoint, "read", counting):
            ours = loaded(mesh, folder, mode)
        by_rank = everyones(counts)
        for name, tensor in tensors_in(folder).items():
            shares = [each.get(name, 0) for each in by_rank]
            if COPIES.fullmatch(name):
                assert not any(shares), name
            elif not CUT[mode].fullmatch(name):
                assert shares == [tensor.nbytes] * mesh.size(), name
            elif name.endswith("scale_inv") and mode == "tensor":
                assert sum(shares) >= tensor.nbytes > max(shares), name  # A cut may split a block.
            else:
                assert sum(shares) == tensor.nbytes, name
                assert max(shares) < tensor.nbytes or re.search(r"experts\.\d", name), name
        assert ours.generate(PROMPTS, 4).tokens == loaded(None, folder).generate(PROMPTS, 4).tokens


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_each_byte_of_a_cut_weight_is_read_by_one_rank(tmp_path, count):
    floats = written(tmp_path / "floats", "deepseek_v3", moe_intermediate_size=96)
    stacked = written(tmp_path / "stacked", "qwen3_5_moe_text")
    settings = json.loads((stacked / "config.json").read_text()) | {"tie_word_embeddings": False}
    releases.write(settings, stacked)
    ranks.run(count, _count_bytes, [floats, as_block_fp8(floats, tmp_path / "fp8"), stacked])


class _Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), settings=None):
        result = function(*arguments, **settings or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.values = max(self.values, result.numel())
        return result


def _made_in_part(mesh, cases):
    for folder, options in cases:
        expected = loaded(None, folder, **options).generate(PROMPTS, 4, record_trees=True)
        for mode in MODES:
            with _Largest() as largest:
                ours = loaded(mesh, folder, mode, **options)
            assert largest.values < 8 * 2 * 160 * 64  # These are a layer's gates and ups.
            result = ours.generate(PROMPTS, 4, record_trees=True)
            assert (result.tokens, result.trees) == (expected.tokens, expected.trees)


@pytest.mark.parametrize(
    "kinds", [["dummy"], pytest.param(["dummy fp8", "int4", "fp8"], marks=pytest.mark.slow)]
)
def test_random_and_rounded_weights_are_one_devices(tmp_path, kinds):
    folder = checkpoint("deepseek_v3", n_routed_experts=8, moe_intermediate_size=160)
    cases = {
        "dummy": (folder, {"load_format": "dummy", "dtype": "fp32"}),
        "dummy fp8": (
            edited(
                folder, tmp_path, quantization_config=BLOCK_FP8 | {"weight_block_size": [48, 48]}
            ),
            {"load_format": "dummy", "dtype": "fp32"},
        ),
        "int4": (folder, {"quantization": "int4"}),
        "fp8": (folder, {"quantization": "fp8"}),
    }
    ranks.run(2, _made_in_part, [cases[kind] for kind in kinds])


def as_in_a_hub_cache(folder):
    """There a file is a link to a blob, which is named by its SHA-256."""
    file = folder / "model.safetensors"
    file.symlink_to(file.rename(folder / hashlib.sha256(file.read_bytes()).hexdigest()))
    return folder


def _other_parts(mesh, plain_copy, cached, cases):
    rank = mesh.get_local_rank()
    for message, other, mode in cases:
        with pytest.raises(ValueError, match=f"{message} must be the same on every rank"):
            loaded(mesh, [cached, other][rank], mode)
    assert loaded(mesh, [cached, plain_copy][rank]).generate(PROMPTS, 1).tokens


def test_files_that_differ_only_in_cut_weights_are_told_apart(tmp_path):
    folder, values = checkpoint("llama"), "model.layers.1.self_attn.v_proj.weight"

    def changed(name):
        other = edited(folder, tmp_path / name, lambda tensors: tensors[name][-1, -1].add_(0.01))
        return as_in_a_hub_cache(other)

    halved = edited(folder, tmp_path / "half", lambda t: t.update({values: t[values].half()}))
    cases = [
        ("the SHA-256 of the files", changed(values), "tensor"),
        ("the SHA-256 of the files", changed("lm_head.weight"), "data"),
        ("the SHA-256 of the files", changed(MTP + "mlp.down_proj.weight"), "tensor"),
        ("the names, shapes and dtypes in the files", halved, "tensor"),
    ]
    ranks.run(2, _other_parts, folder, as_in_a_hub_cache(edited(folder, tmp_path / "same")), cases)
