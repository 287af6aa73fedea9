"""The launch plans, checked without a GPU against what the kernels require of them."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtp_ops.ops.gemm import planning, register_planning
from mtp_ops.runtime import bindings
from mtp_ops.runtime.sizes import ceil_div

H100 = bindings.Device(0, 132, 232448, hopper=True, overlaps_launches=True)
A10 = bindings.Device(0, 72, 101376, hopper=False, overlaps_launches=False)


@pytest.fixture(autouse=True)
def _cluster_counts(monkeypatch):
    counts = {2: 66, 4: 30, 8: 15}
    extension = SimpleNamespace(resident_clusters=lambda _, splits: counts[splits])
    monkeypatch.setattr(bindings, "extension", extension)
    yield
    planning._projection_plan.cache_clear()
    planning._wide_projection_plan.cache_clear()
    planning._wide_head_plan.cache_clear()


def weight(rows, k, dtype=torch.bfloat16):
    return torch.empty(rows, k, dtype=dtype, device="meta")


@given(tokens=st.integers(1, 64), rows=st.integers(1, 10**6), vectors=st.integers(1, 4096))
def test_plans_cover_the_weight_and_fit_the_device(tokens, rows, vectors):
    matrix = weight(rows, 8 * vectors)
    head = planning.for_head(H100, tokens, matrix)
    projection = planning.for_projection(H100, tokens, [matrix])
    assert head.splits == 1
    assert head.row_blocks <= ceil_div(rows, head.tile_rows)
    assert projection.row_blocks == ceil_div(rows, projection.tile_rows)
    assert projection.tile_rows % 8 == 0
    for plan in (head, projection):
        k_tile_rows = ceil_div(plan.tile_rows, 64) * 64 + plan.token_tile
        assert plan.stages * plan.k_tiles_per_stage * k_tile_rows * 128 + 2048 <= H100.shared_bytes
        assert tokens <= plan.token_tile
        assert 2 <= plan.stages <= 32
    for ahead in (*planning.prefetch_rows(matrix), *planning.prefetch_columns([matrix], 1 << 24)):
        assert (ahead.rows - 1) * ahead.pitch_bytes + ahead.row_bytes <= matrix.nbytes


@given(rows=st.integers(1, 10**6), others=st.lists(st.integers(1, 10**4), max_size=2))
def test_wide_plans_cover_the_weights_and_fit_the_device(rows, others):
    heights = (rows, *others)
    head = planning.for_head(H100, 128, weight(rows, 64))
    projections = planning.wide_projection_plans(H100, heights)
    assert head.tile_rows <= 192
    assert head.row_blocks <= min(ceil_div(rows, head.tile_rows) + 1, H100.multiprocessors)
    for plan in projections:
        tiles = sum(ceil_div(height, plan.tile_rows) for height in heights)
        assert plan.row_blocks == tiles + (plan.paired and tiles % 2)
        assert plan.tile_rows <= 256
    for plan in (head, *projections):
        pair = 2 if plan.paired else 1
        assert plan.row_blocks % pair == 0
        assert plan.splits * pair <= 8
        assert plan.stages >= 3
        k_tile_rows = ceil_div(plan.tile_rows, 8) * 8 + 128
        pipeline_bytes = plan.stages * plan.k_tiles_per_stage * k_tile_rows * 128
        sums_bytes = 128 * (ceil_div(plan.tile_rows, 64) * 64 + 4) * 4
        assert sums_bytes <= pipeline_bytes <= H100.shared_bytes - 2048


@pytest.mark.parametrize("tokens", [65, 128])
@pytest.mark.parametrize(
    ("heights", "k"), [((4096, 1024, 1024), 4096), ((11008, 11008), 4096), ((4096,), 11008)]
)
def test_a_large_layer_fills_the_device_with_pairs_of_tall_tiles(heights, k, tokens):
    plan = planning.for_projection(H100, tokens, [weight(height, k) for height in heights])
    assert plan.paired
    assert plan.tile_rows >= 96
    assert 120 <= plan.row_blocks * plan.splits <= H100.multiprocessors


@given(data=st.data(), bits=st.sampled_from([8, 4]), rows=st.integers(1, 10**6))
def test_a_screens_plan_fits_its_kernels(data, bits, rows):
    tokens = data.draw(st.integers(1, planning.tokens_per_screen_pass(bits)))
    plan = planning.for_screen(H100, tokens, weight(rows, 64), bits)
    k_tile_rows = ceil_div(plan.tile_rows, 64) * 64 + plan.token_tile
    assert plan.stages * plan.k_tiles_per_stage * k_tile_rows * 128 + 2048 <= H100.shared_bytes
    assert tokens * 16 // bits <= plan.token_tile
    assert plan.tile_rows % 16 == 0
    # A pair may have one block without rows, and no more.
    assert plan.row_blocks <= ceil_div(rows, plan.tile_rows) + 1
    assert plan.row_blocks % 2 == 0
    assert plan.k_tiles_per_stage >= 2


@pytest.mark.parametrize(
    ("device", "tokens", "matrix", "streams"),
    [
        (H100, 64, weight(129280, 7168), True),
        (H100, 128, weight(129280, 7168), True),
        (H100, 129, weight(248320, 1024), False),
        (H100, 1, weight(1024, 1020), False),
        (H100, 1, weight(1024, 1024).T, False),
        (H100, 1, weight(1, 1024).expand(8, 1024), False),
        (A10, 1, weight(129280, 7168), False),
    ],
)
def test_when_the_head_streams(device, tokens, matrix, streams):
    assert (planning.for_head(device, tokens, matrix) is not None) == streams


@pytest.mark.parametrize("tokens", [1, 128])
@pytest.mark.parametrize("largest", [1, 2, 4, 8])
def test_a_plan_takes_no_cluster_that_the_device_refuses(monkeypatch, largest, tokens):
    monkeypatch.setattr(
        bindings.extension,
        "resident_clusters",
        lambda _, splits: 128 // splits * (splits <= largest),
    )
    projection = planning.for_projection(H100, tokens, [weight(512, 16384)])
    assert (projection.splits, projection.paired) == (largest, False)
    assert largest > 1 or not planning.for_head(H100, tokens, weight(512, 16384)).paired


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv(bindings.PATH_VARIABLE, "fast")
    with pytest.raises(ValueError, match=r"MTP_OPS_PATH must be one of .* got 'fast'"):
        planning.for_head(H100, 1, weight(8, 8))


@pytest.mark.parametrize("device", [H100, A10])
@given(
    tokens=st.integers(1, 256), rows=st.integers(1, 10**6), width=st.integers(1, 10**5),
    step_bytes=st.sampled_from([1056, 1168, 1664, 2064, 2560]),
)  # fmt: skip
def test_the_register_stream_has_a_plan_that_fits(device, tokens, rows, width, step_bytes):
    work = register_planning.Work.of(tokens, [rows], width, step_bytes)
    plan = register_planning.choose(device, work)
    tiles = plan.team_warps * (2 if plan.token_tile > 16 and not device.hopper else 1)
    steps = plan.stages * plan.teams * plan.team_steps
    assert steps * (256 * plan.token_tile + tiles * step_bytes) <= device.shared_bytes
    assert plan.stages >= 2
    assert plan.teams * plan.team_warps <= 23
    assert not device.hopper or plan.token_tile <= 16 or plan.team_warps % 4 == 0


def test_older_gpus_get_none_of_hoppers_plans():
    matrix = weight(4096, 4096)
    assert planning.for_projection(A10, 1, [matrix]) is None
    assert planning.for_screen(A10, 1, matrix, 8) is None


@pytest.mark.parametrize(("megabytes", "limits"), [(1853, [64, 64]), (509, [32, 32])])
def test_a_screens_token_limits(megabytes, limits):
    assert [
        planning.max_screened_tokens(bits, True, megabytes * 10**6) for bits in (8, 4)
    ] == limits
