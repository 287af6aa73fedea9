"""The families with an indexer on tensor-parallel ranks, each of which keeps it whole."""

import pytest
import ranks
from checkpoints import PROMPTS, load
from sparse_models import FAMILIES, LONG, folder_of, texts
from test_parallel_recurrence import COUNT, TREE, assert_as_alone, everyones, sharded

SOME = [PROMPTS[1], LONG]


def _as_one_device(mesh, folder, expected):
    ours, alone = sharded(mesh, folder, **TREE), load(folder, mesh.device_type, **TREE)
    assert assert_as_alone(ours, alone, SOME).tokens == expected
    own, whole = (each.model.model.layers[0].self_attn for each in (ours, alone))
    assert sum(everyones(len(own.kv_b_proj.weight))) == len(whole.kv_b_proj.weight)
    assert own.indexer.wq_b.weight.equal(whole.indexer.wq_b.weight)

    # Ranks whose indexers differed would attend to different entries.
    own.indexer.wk.weight.add_(mesh.get_local_rank())
    with pytest.raises(ValueError, match="weights that are not sharded must be the same"):
        ours.generate(SOME, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "count"), [(FAMILIES[0], 2), (FAMILIES[1], 3)])
def test_text_is_transformers_and_drafts_are_one_devices(family, count):
    folder = folder_of(family)
    ranks.run(count, _as_one_device, folder, texts(folder, SOME, COUNT))
