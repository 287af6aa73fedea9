"""Sliding layers on tensor-parallel ranks that hold different numbers of heads."""

import pytest
import ranks
import torch.distributed as dist
from checkpoints import checkpoint, load
from engines import buffers_of, resumed_in, runner_of, scheduler_of

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.engine import capacity

SETTINGS = {
    "sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1,
    "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3,
}  # fmt: skip
PROMPTS = [[1 + (seed * place) % 90 for place in range(40 + seed)] for seed in (1, 2, 3)]


def _as_one_device(mesh, folder):
    ours = SpeculativeDecoder.from_pretrained(
        folder, SpeculativeConfig(max_draft_len=3), compile=False, device_mesh=mesh,
        prefill_chunk_size=16,
    )  # fmt: skip
    expected = load(folder, mesh.device_type).generate(PROMPTS, 60).tokens
    room = (19 + 9 * mesh.get_local_rank()) * runner_of(ours).block_bytes
    capacity.available_bytes = lambda _: room - sum(each.nbytes for each in buffers_of(ours))
    resumed = resumed_in(ours)
    assert ours.generate(PROMPTS, 60).tokens == expected
    assert resumed
    sizes = [None] * mesh.size()
    dist.all_gather_object(sizes, scheduler_of(ours).allocator.sizes())
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("count", "device"), [pytest.param(2, "cpu", marks=pytest.mark.slow), ranks.on_gpu(2)]
)
def test_ranks_with_unequal_memory_make_the_same_plans(count, device):
    ranks.run(count, _as_one_device, checkpoint("qwen2", **SETTINGS), device=device)
