"""A low-bit copy is built once, shared, never stale, and freed with its weight."""

import gc
import weakref

import pytest
import simulated_graphs
import torch
from hard_heads import copy_of
from heads import compiled
from oracle import assert_same
from torch import nn

import compile_passes
import mtp_ops
from mtp_ops import ScreenedHead
from mtp_ops.ops._screen_copy import LowBitCopy

ROWS, WIDTH = 1500, 64


def layer_and_hidden(device):
    layer = nn.Linear(WIDTH, ROWS, bias=False).to(device, torch.bfloat16)
    return layer, torch.randn(6, WIDTH).to(layer.weight)


@pytest.fixture
def builds(monkeypatch):
    built, fill = [], LowBitCopy.fill
    monkeypatch.setattr(
        LowBitCopy, "fill", lambda self, w: built.append(self.bits) or fill(self, w)
    )
    return built


def _by_class(layer, rows):
    return ScreenedHead(layer.weight if rows == ROWS else layer.weight[:rows]).argmax


def _by_option(layer, rows):
    return compiled(lambda hidden: layer(hidden)[:, :rows].argmax(-1), screen="int8")


USES = {
    "class": _by_class,
    "option": _by_option,
    "class in our backend": lambda *args: compiled(_by_class(*args)),
    "class in Inductor's graphs": lambda *args: torch.compile(
        _by_class(*args), mode="reduce-overhead", fullgraph=True
    ),
}


def _load(layer):
    layer.load_state_dict({"weight": torch.randn(ROWS, WIDTH)})


def _write_in_inference_mode(layer):
    with torch.inference_mode():
        layer.weight.neg_()


def _optimise(layer, fused=False):
    layer.weight.grad = torch.randn_like(layer.weight)
    torch.optim.SGD(layer.parameters(), lr=1, fused=fused).step()


def _write_unseen(layer):
    layer.weight.data.neg_()
    mtp_ops.refresh_screens()


WRITES = [
    _load, _write_in_inference_mode, _optimise, _write_unseen,
    lambda layer: _optimise(layer, fused=True),
    lambda layer: layer.weight[100:].mul_(-2),
    lambda layer: layer.state_dict()["weight"].neg_(),
]  # fmt: skip


@pytest.mark.parametrize("rows", [ROWS, ROWS - 7])
@pytest.mark.parametrize("use", USES)
def test_each_write_rebuilds_the_copy_once(monkeypatch, builds, device, use, rows):
    if device == "cpu":
        simulated_graphs.install(monkeypatch)
    layer, hidden = layer_and_hidden(device)
    run = USES[use](layer, rows)
    with compile_passes.record() as report:
        for count, write in enumerate([lambda _: None, *WRITES], 1):
            gc.collect()  # refresh_screens would also rebuild what earlier tests have left
            write(layer)
            for _ in range(3):
                assert_same(run(hidden), mtp_ops.lm_head_argmax(hidden, layer.weight[:rows]))
            assert len(builds) == count or write is _write_unseen
            builds[:] = [8] * count
    assert report.captures == (use in ("option", "class in our backend"))


@pytest.mark.parametrize("use", ["class", "option"])
def test_a_cast_or_moved_weight_gets_a_new_copy_and_frees_the_old(device, use):
    layer, hidden = layer_and_hidden("cpu")
    run = USES[use](layer, ROWS)
    run(hidden)
    old = weakref.ref(copy_of(layer.weight))
    layer.to(device, torch.float16).weight.neg_()
    hidden = hidden.to(layer.weight)
    assert_same(run(hidden), mtp_ops.lm_head_argmax(hidden, layer.weight))
    assert old() is None


def test_calibration_follows_a_moved_weight(device):
    layer, hidden = layer_and_hidden("cpu")
    head = ScreenedHead(layer.weight, calibration=hidden)
    hint = copy_of(layer.weight).hint
    head.argmax(hidden.to(layer.to(device, torch.float16).weight))
    assert_same(copy_of(layer.weight).hint.cpu(), hint)


def test_a_new_weight_at_an_old_address_is_not_replayed_with_the_old_copy(monkeypatch, device):
    if device == "cpu":
        simulated_graphs.install(monkeypatch)
    layer, hidden = layer_and_hidden(device)
    run = compiled(lambda hidden, weight: (hidden @ weight.T).argmax(-1), screen="int8")
    for _ in range(2):
        weight = torch.from_dlpack(layer.weight.normal_().data)  # another storage each time
        for _ in range(3):
            assert_same(run(hidden, weight), mtp_ops.lm_head_argmax(hidden, weight))
        del weight


def test_all_uses_share_one_copy_of_each_width(builds, device):
    layer, hidden = layer_and_hidden(device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for run in (_by_class(layer, ROWS), _by_option(layer, ROWS)):
                run(hidden)
            ScreenedHead(layer.weight.detach(), norm_weight=hidden[0]).argmax(hidden)
            ScreenedHead(layer.weight.data, bits=4).argmax(hidden)
    assert builds == [8, 4]


def test_a_slice_keeps_its_copy_in_inference_mode(builds, device):
    layer, hidden = layer_and_hidden(device)
    run = _by_option(layer, ROWS - 7)
    with torch.inference_mode():
        for _ in range(3):
            run(hidden)
    assert builds == [8]


def test_a_copy_outlives_its_head_but_not_its_weight(device):
    weight = layer_and_hidden(device)[0].weight
    ScreenedHead(weight)
    codes = weakref.ref(copy_of(weight).codes)
    assert codes() is not None
    del weight
    assert codes() is None


def test_a_write_through_data_needs_a_refresh(device):
    layer, hidden = layer_and_hidden(device)
    head = ScreenedHead(layer.weight)
    layer.weight.data.neg_()
    expected = mtp_ops.lm_head_argmax(hidden, layer.weight)
    assert not torch.equal(head.argmax(hidden), expected)
    head.refresh()
    assert_same(head.argmax(hidden), expected)


def test_a_weight_that_cannot_be_watched_is_not_screened(device):
    with torch.inference_mode(), pytest.warns(RuntimeWarning, match="inference_mode"):
        layer, hidden = layer_and_hidden(device)
        head = ScreenedHead(layer.weight)
        _load(layer)
        assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, layer.weight))
        assert (head.nbytes, head.survivors(hidden).union) == (0, ROWS)


def test_a_weight_that_cannot_be_watched_is_reported():
    with torch.inference_mode(), pytest.warns(RuntimeWarning, match="inference_mode"):
        layer, hidden = layer_and_hidden("cpu")
        report = compile_passes.explain(_by_option(layer, ROWS), hidden)
    assert not report.screens
    assert ["inference_mode" in miss for miss in report.misses] == [True]


def test_a_buffer_of_compiled_code_gets_no_copy():
    (first, hidden), (second, _) = layer_and_hidden("cpu"), layer_and_hidden("cpu")

    @torch.compile
    def run(hidden):
        tokens = torch.ops.mtp.screened_argmax(hidden, first.weight * 2)[0]
        return torch.ops.mtp.screened_argmax(hidden, second.weight * (tokens[0] >= 0))[0]

    with pytest.warns(RuntimeWarning, match="neither a parameter nor"):
        assert_same(run(hidden), mtp_ops.lm_head_argmax(hidden, second.weight))


def test_a_screened_parameter_can_still_be_swapped():
    layer, hidden = layer_and_hidden("cpu")
    head = ScreenedHead(layer.weight)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for change in (_load, nn.Module.half, _load):
            change(layer)
            hidden = hidden.to(layer.weight)
            assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, layer.weight))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_a_refresh_waits_for_an_offloaded_weight_to_return():
    layer, hidden = layer_and_hidden("cpu")
    head, storage = ScreenedHead(layer.weight), layer.weight.untyped_storage()
    storage.resize_(0)
    mtp_ops.refresh_screens()
    assert storage.nbytes() == 0
    storage.resize_(layer.weight.nbytes)
    layer.weight.data.normal_()
    assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, layer.weight))


def test_an_optimiser_leaves_the_copy_of_a_frozen_weight_alone(builds):
    layer, hidden = layer_and_hidden("cpu")
    head = ScreenedHead(layer.weight)
    torch.optim.SGD(layer.parameters(), fused=True).step()
    head.argmax(hidden)
    assert builds == [8]


def test_a_failed_build_is_not_used(monkeypatch):
    layer, hidden = layer_and_hidden("cpu")
    head = ScreenedHead(layer.weight)
    _load(layer)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LowBitCopy, "fill", lambda *_: 1 / 0)
        head.argmax(hidden)
    assert_same(head.argmax(hidden), mtp_ops.lm_head_argmax(hidden, layer.weight))


@pytest.mark.cuda
def test_the_users_own_graph_is_valid_after_a_refresh():
    layer, hidden = layer_and_hidden("cuda")
    head, graph = ScreenedHead(layer.weight), torch.cuda.CUDAGraph()
    head.argmax(hidden)
    with torch.cuda.graph(graph):
        tokens, union = head.argmax(hidden), head.survivors(hidden).union
    for value in (1.0, float("nan"), 2.0):
        _load(layer)
        head.refresh()
        hidden[0, 0] = value
        graph.replay()
        assert_same(tokens, mtp_ops.lm_head_argmax(hidden, layer.weight))
        assert (union == ROWS) == (value != value)


@pytest.mark.cuda
def test_a_stale_copy_is_not_captured():
    layer, hidden = layer_and_hidden("cuda")
    head, graph = ScreenedHead(layer.weight), torch.cuda.CUDAGraph()
    _load(layer)
    expected = mtp_ops.lm_head_argmax(hidden, layer.weight)
    with pytest.warns(RuntimeWarning, match="during a CUDA graph"), torch.cuda.graph(graph):
        tokens = head.argmax(hidden)
    graph.replay()
    assert_same(tokens, expected)


@pytest.mark.cuda
def test_building_takes_little_more_memory_than_the_copy():
    weight = torch.randn(65536, 4096, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    head = ScreenedHead(weight)
    assert torch.cuda.max_memory_allocated() - before - head.nbytes < 200e6
