"""The dense Qwen3.5 models on tensor-parallel ranks, whose recurrent states differ in size."""

import pytest
import ranks
import releases
import torch.distributed as dist
from checkpoints import PROMPTS, load, plain
from engines import runner_of

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.engine import settings

COUNT = 8
TREE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 3, "max_total_draft_tokens": 7}
LONG = PROMPTS[2] * 2


def written(folder, family, kv_heads, key_heads):
    heads = {
        "num_key_value_heads": kv_heads, "num_attention_heads": 2 * kv_heads,
        "linear_num_key_heads": key_heads, "linear_num_value_heads": 3 * key_heads,
    }  # fmt: skip
    config = releases.CONFIGS[family]
    if "text_config" in config:
        heads = {"text_config": config["text_config"] | heads}
    folder.mkdir(exist_ok=True)
    releases.write(config | heads, folder)
    return folder


def sharded(mesh, folder, compile=False, **drafting):
    config = SpeculativeConfig(max_draft_len=3, **drafting)
    return SpeculativeDecoder.from_pretrained(
        folder, config, compile=compile, device_mesh=mesh, prefill_chunk_size=16
    )


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_as_alone(ours, alone, prompts):
    first, second = (each.generate(prompts, COUNT, record_trees=True) for each in (ours, alone))
    assert (first.tokens, first.trees) == (second.tokens, second.trees)
    return first


def _as_one_device(mesh, folder):
    for drafting in [TREE] if mesh.size() == 2 else [{}, TREE]:
        ours, alone = sharded(mesh, folder, **drafting), load(folder, mesh.device_type, **drafting)
        assert_as_alone(ours, alone, [*PROMPTS[:2], LONG])
        assert assert_as_alone(ours, alone, [[*LONG, 7]]).stats.cached_prompt_tokens == 32
    assert plain(ours.model, LONG, 4) == plain(alone.model, LONG, 4)

    sizes = everyones(runner_of(ours).model.cache.slot_bytes)
    assert len(set(sizes)) > 1
    assert sum(sizes) == runner_of(alone).model.cache.slot_bytes
    # With so little room, each rank's own size would give it other limits.
    settings._STATE_BYTES, settings._SNAPSHOT_BYTES = 9 * max(sizes), 5 * max(sizes)
    limits = sharded(mesh, folder, **TREE)._engine()._scheduling
    assert (limits.max_batch_size, limits.max_snapshots) == (9, 5)

    # A recurrent layer's norm stays whole, so the ranks still compare it.
    ours.model.model.layers[0].linear_attn.norm.weight.add_(mesh.get_local_rank())
    with pytest.raises(ValueError, match="weights that are not sharded must be the same"):
        ours.generate(PROMPTS, 1)


@pytest.mark.compat
@pytest.mark.parametrize(
    ("count", "family", "kv_heads", "key_heads", "device"),
    [
        (2, "qwen3_5", 3, 5, "cpu"),
        pytest.param(3, "qwen3_5_text", 5, 4, "cpu", marks=pytest.mark.slow),
        ranks.on_gpu(2, "qwen3_5", 3, 5),
    ],
)
def test_text_and_drafts_are_one_devices(tmp_path, count, family, kv_heads, key_heads, device):
    ranks.run(count, _as_one_device, written(tmp_path, family, kv_heads, key_heads), device=device)


def _compiled(mesh, folder):
    assert_as_alone(sharded(mesh, folder, compile=True), load(folder), PROMPTS)


@pytest.mark.slow
def test_compiled_ranks_give_one_devices_text_and_drafts(tmp_path):
    ranks.run(2, _compiled, written(tmp_path, "qwen3_5_text", 3, 3))


def _too_few_heads(mesh, folders):
    for message, folder in folders.items():
        with pytest.raises(ValueError, match=f"each of the 2 ranks needs a {message} is 1"):
            sharded(mesh, folder)


def test_each_rank_needs_a_head_of_both_kinds(tmp_path):
    folders = {
        "key-value head, but num_key_value_heads": written(tmp_path / "kv", "qwen3_5", 1, 2),
        "recurrent key head, but linear_num_key_heads": written(tmp_path / "key", "qwen3_5", 2, 1),
    }
    ranks.run(2, _too_few_heads, folders)
