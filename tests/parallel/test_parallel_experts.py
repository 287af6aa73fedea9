"""The families with experts, and with latent attention, on tensor-parallel ranks."""

import pytest
import ranks
import releases
from checkpoints import PROMPTS, load, plain
from quantized_models import load_as, with_random_codes
from test_parallel_recurrence import TREE, assert_as_alone, everyones, sharded

import compile_passes
from mtp_ops.hf.families import families

FAMILIES = [name for name in releases.CONFIGS if families()[name].has_experts]
# None of these divides by 3, and an expert's 40 features do not divide into vectors by 2 or 4.
SIZES = {
    "num_attention_heads": 8, "num_key_value_heads": 8, "moe_intermediate_size": 40,
    "linear_num_key_heads": 4, "linear_num_value_heads": 8,
}  # fmt: skip


def written(folder, family, **changes):
    config = releases.CONFIGS[family]
    text = config.get("text_config", config)
    own = {name: size for name, size in SIZES.items() if name in text} | changes
    folder.mkdir()
    releases.write(
        config | ({"text_config": text | own} if "text_config" in config else own), folder
    )
    return folder


def expert_values(decoder):
    owners = decoder.model, *decoder.mtp_modules
    weights = (pair for owner in owners for pair in owner.named_parameters())
    return sum(w.numel() for name, w in weights if "expert" in name and "_proj" in name)


def _as_one_device(mesh, folders, drafting):
    for folder in folders:
        ours, alone = sharded(mesh, folder, **drafting), load(folder, mesh.device_type, **drafting)
        assert_as_alone(ours, alone, PROMPTS)
        assert plain(ours.model, PROMPTS[0], 3) == plain(alone.model, PROMPTS[0], 3)
        shares = everyones(expert_values(ours))
        assert min(shares) > 0 and sum(shares) == expert_values(alone)

    # Ranks whose routers differed would add up the parts of different experts.
    ours.model.model.layers[-1].mlp.shard.gate.weight.add_(mesh.get_local_rank())
    with pytest.raises(ValueError, match="weights that are not sharded must be the same"):
        ours.generate(PROMPTS, 1)


@pytest.mark.parametrize(
    ("count", "device"),
    [
        (2, "cpu"),
        *(pytest.param(n, "cpu", marks=pytest.mark.slow) for n in (3, 4)),
        ranks.on_gpu(2),
    ],
)
def test_text_and_drafts_are_one_devices(tmp_path, count, device):
    folders = [written(tmp_path / family, family) for family in FAMILIES]
    ranks.run(count, _as_one_device, folders, TREE if count == 3 else {}, device=device)


def _compiled(mesh, folder):
    alone = load(folder)
    with compile_passes.record() as report:
        tokens = sharded(mesh, folder, compile=True).generate(PROMPTS, 6).tokens
    assert tokens == alone.generate(PROMPTS, 6).tokens and "lm_head_argmax" in report.fusions


@pytest.mark.slow
def test_compiled_ranks(tmp_path):
    ranks.run(2, _compiled, written(tmp_path / "model", "deepseek_v3"))


def _as_dequantised(mesh, folder):
    ours = load_as(None, folder, None, device_mesh=mesh)
    assert_as_alone(ours, load_as("none", folder), PROMPTS)
    packed = ours.model.model.layers[-1].mlp.shard.experts.packed_weights()
    assert sum(everyones(packed["0.down_proj"].in_features)) == 160


@pytest.mark.slow
def test_quantised_experts_stay_packed(tmp_path):
    source = written(tmp_path / "floats", "deepseek_v3", moe_intermediate_size=160)
    with_random_codes(source, ["block fp8"]).save_pretrained(tmp_path / "packed")
    ranks.run(3, _as_dequantised, tmp_path / "packed")
