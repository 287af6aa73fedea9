"""Tensor parallelism on models whose weights stay quantised."""

import pytest
import ranks
from checkpoints import PROMPTS, checkpoint
from eagles import eagle
from quantized import KINDS
from quantized_models import COUNT, load_as, texts_of, with_random_codes
from test_parallel_recurrence import written
from test_partial_reads import SHARED_HEAD, as_in_a_hub_cache

from mtp_ops import SpeculativeConfig
from mtp_ops.layers.quantization.linear import PackedModule

COUNTS = [(2, "cpu"), (3, "cpu"), ranks.on_gpu(2)]
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}


def sharded(mesh, folder, quantization=None, **options):
    return load_as(quantization, folder, None, device_mesh=mesh, **options)


def _as_dequantised(mesh, folder, compile=False):
    ours, alone = sharded(mesh, folder, compile=compile), load_as("none", folder, mesh.device_type)
    first, second = (each.generate(PROMPTS, COUNT, record_trees=True) for each in (ours, alone))
    assert (first.tokens, first.trees) == (second.tokens, second.trees)
    assert texts_of(ours.model) == first.tokens
    for layer in (ours.model.model.layers[0], ours.mtp_modules[0].layer):
        assert isinstance(layer.mlp.down_proj.shard, PackedModule)


def _whole_groups(mesh, folder):
    mlp = sharded(mesh, folder, "int4").model.model.layers[0].mlp
    shard = mlp.down_proj.shard
    assert shard.order is None
    assert "1x128" in shard.scheme
    assert shard.in_features == mlp.up_proj.out_features in (128, 256)


def _each(mesh, *checks):
    for check, folder in checks:
        check(mesh, folder)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "device"), COUNTS)
def test_ranks_give_the_dequantised_models_text_and_drafts(tmp_path, count, device):
    dense = checkpoint("llama", attention_bias=True, mlp_bias=True, intermediate_size=200, **HEADS)
    with_random_codes(dense, KINDS).save_pretrained(tmp_path / "dense")
    wide = checkpoint("llama", intermediate_size=384, **HEADS)
    checks = (_as_dequantised, tmp_path / "dense"), (_whole_groups, wide)
    ranks.run(count, _each, *checks, device=device)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "device"), COUNTS)
def test_shuffled_groups_and_recurrent_layers_are_cut(tmp_path, count, device):
    sources = {
        "shuffled": (
            checkpoint("llama", hidden_size=128, intermediate_size=192, **HEADS),
            ["shuffled"],
        ),
        "narrow": (checkpoint("llama", intermediate_size=20, **HEADS), ["zero points"]),
        "hybrid": (written(tmp_path / "floats", "qwen3_5", 3, 5), ["block fp8", "zero points"]),
    }
    for name, (source, kinds) in sources.items():
        with_random_codes(source, kinds).save_pretrained(tmp_path / name)
    ranks.run(count, _each, *((_as_dequantised, tmp_path / n) for n in sources), device=device)


@pytest.mark.slow
def test_compiled_ranks_give_the_dequantised_models_text(tmp_path):
    load_as("int4", checkpoint("llama")).save_pretrained(tmp_path)
    ranks.run(2, _as_dequantised, tmp_path, True)


def _differing(mesh, folders, floats, drafter):
    rank = mesh.get_local_rank()
    with pytest.raises(ValueError, match="checksum of the model's weights must be the same"):
        sharded(mesh, folders[rank], config=SpeculativeConfig(**SHARED_HEAD))
    with pytest.raises(ValueError, match="SHA-256 of the files must be the same"):
        sharded(mesh, folders[rank])
    # An EAGLE drafter's layers stay whole, so the ranks go on comparing them.
    config = SpeculativeConfig(speculative_model=str(drafter))
    decoder = sharded(mesh, floats, "int4", config=config)
    decoder.mtp_modules[0].layers[0].mlp.up_proj.records[0, 0, 0] ^= rank
    with pytest.raises(ValueError, match="weights that are not sharded must be the same"):
        decoder.generate(PROMPTS, 1)


@pytest.mark.slow
def test_ranks_with_other_codes_are_refused(tmp_path):
    for name in "ab":
        with_random_codes(checkpoint("llama"), ["int4"]).save_pretrained(tmp_path / name)
        as_in_a_hub_cache(tmp_path / name)
    ranks.run(2, _differing, [tmp_path / "a", tmp_path / "b"], checkpoint("llama"), eagle(3))
