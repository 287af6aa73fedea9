"""A low-bit copy is built once, shared, never stale, and freed with its weight."""

import gc
import threading
import weakref

import pytest
import ranks
import simulated_graphs
import torch
from checkpoints import PROMPTS, checkpoint, load
from engines import graphs_of, set_capture
from hard_heads import copy_of
from heads import compiled
from oracle import assert_same
from torch import nn

import compile_passes
import mtp_ops
from mtp_ops import ScreenedHead
from mtp_ops.ops.screening import screen_store
from mtp_ops.ops.screening.screen_copy import LowBitCopy
from mtp_ops.runtime import cuda_graphs, torch_compat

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
@pytest.mark.codegen_optional
@pytest.mark.many_cases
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


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("use", ["class", "option"])
def test_a_write_through_data_is_answered_from_the_weight(monkeypatch, builds, device, use, bits):
    if device == "cpu":
        simulated_graphs.install(monkeypatch)
    layer, hidden = layer_and_hidden(device)
    run = compiled(lambda hidden: layer(hidden).argmax(-1), screen=f"int{bits}")
    if use == "class":
        run = ScreenedHead(layer.weight, bits=bits).argmax
    with compile_passes.record() as report:
        for _ in range(3):
            run(hidden)
    assert report.captures == (use == "option")
    layer.weight.data.copy_(torch.randn(ROWS, WIDTH))
    for rebuilds in (0, 1, 1):
        assert_same(run(hidden), mtp_ops.lm_head_argmax(hidden, layer.weight))
        assert len(builds) == 1 + rebuilds
    assert not copy_of(layer.weight, bits).stale


def test_a_refresh_finds_a_write_to_a_row_that_no_call_checks(device):
    layer, hidden = layer_and_hidden(device)
    head = ScreenedHead(layer.weight)
    assert 1234 not in head.argmax(hidden)
    layer.weight.data[1234] = hidden[0]
    assert head.argmax(hidden)[0] != 1234
    head.refresh()
    assert head.argmax(hidden)[0] == 1234


def screening_decoder(capturing):
    """Its captured steps are not compiled, so the copy that they would read is made here."""
    decoder = capturing(
        checkpoint("llama"), dtype=torch.bfloat16, verify_screen="int8", enable_prefix_caching=False
    )
    ScreenedHead(decoder.model.lm_head.weight)
    decoder.generate(PROMPTS, 3)
    return decoder, decoder.model.lm_head.weight


def test_a_generation_finds_any_write_and_keeps_its_graphs(capturing, builds):
    decoder, weight = screening_decoder(capturing)
    graphs = dict(graphs_of(decoder))
    writes = [
        lambda data: data.view(torch.int16)[5, 9:10].bitwise_xor_(1),
        lambda data: data[3:5].copy_(data[3:5].flip(0)),
        lambda data: data[3].copy_(data[3].roll(2)),
    ]
    for count, write in enumerate(writes, 2):
        write(weight.data)
        for _ in range(2):
            decoder.generate(PROMPTS, 3)
            assert len(builds) == count
    assert graphs and graphs_of(decoder) == graphs


def return_to_the_same_address(weight):
    """As an offloaded weight may: in another storage, so that the old one's copies are freed."""
    weight.data = torch.from_dlpack(weight.data)


def test_graphs_do_not_outlive_the_copy_that_they_read(capturing):
    decoder, weight = screening_decoder(capturing)
    engine = decoder._engine()
    graphs = dict(graphs_of(decoder))
    return_to_the_same_address(weight)
    decoder.generate(PROMPTS, 3)
    assert decoder._engine() is engine and graphs_of(decoder).keys() == graphs.keys()
    assert graphs and not any(graphs_of(decoder)[key] is graph for key, graph in graphs.items())

    stream = decoder.stream(PROMPTS, 9)
    next(stream)
    return_to_the_same_address(weight)
    with pytest.raises(RuntimeError, match="the model has since been moved"):
        next(stream)


def _one_rank_moves(mesh, folder):
    cuda_graphs.of_current_stream = lambda device: simulated_graphs.CALLING
    config = mtp_ops.SpeculativeConfig(max_draft_len=2, verify_screen="int8")
    decoder = mtp_ops.SpeculativeDecoder.from_pretrained(
        folder, config, device="cpu", compile=False, device_mesh=mesh, enable_prefix_caching=False
    )
    engine = decoder._engine()
    set_capture(decoder)
    tokens, graphs = decoder.generate(PROMPTS, 3).tokens, dict(graphs_of(decoder))
    if mesh.get_local_rank() == 1:
        return_to_the_same_address(engine.runner._screened[0])
    assert decoder.generate(PROMPTS, 3).tokens == tokens
    assert decoder._engine() is engine
    assert graphs and not any(graphs_of(decoder)[key] is graph for key, graph in graphs.items())


@pytest.mark.slow
def test_all_ranks_drop_their_graphs_when_one_must():
    ranks.run(2, _one_rank_moves, checkpoint("llama"))


@pytest.mark.cuda
def test_the_decoders_text_follows_writes_that_torch_does_not_count():
    settings = {"device": "cuda", "compile": True, "dtype": torch.bfloat16}
    ours = load(checkpoint("llama"), **settings, draft_screen="int4", verify_screen="int8")
    plain = load(checkpoint("llama"), **settings)

    def favour_one_row(weight):
        weight.data[5] = 8 * weight.data[texts[-1][0][-1]]

    def offload_and_negate(weight):
        return_to_the_same_address(weight)
        weight.data.neg_()

    texts = []
    for write in (lambda _: None, favour_one_row, offload_and_negate):
        for decoder in (ours, plain):
            write(decoder.model.lm_head.weight)
        texts.append(plain.generate(PROMPTS, 9).tokens)
        for _ in range(2):
            assert ours.generate(PROMPTS, 9).tokens == texts[-1]
    assert texts[0] != texts[1] != texts[2]


@pytest.mark.parametrize("rebuild", ["refresh", "write", "first copy"])
def test_a_build_waits_for_a_capture_which_can_still_reach_its_copies(monkeypatch, builds, rebuild):
    layer, hidden = layer_and_hidden("cpu")
    head = ScreenedHead(layer.weight)
    jobs = {
        "refresh": head.refresh,
        "write": lambda: (layer.weight.detach().neg_(), head.argmax(hidden)),
        "first copy": lambda: ScreenedHead(layer.weight, bits=4),
    }
    lock, asked = torch_compat.compile_lock(), threading.Event()
    monkeypatch.setattr(torch_compat, "compile_lock", lambda: asked.set() or lock)
    thread = threading.Thread(target=jobs[rebuild], daemon=True)
    with lock:  # as a capture holds it
        thread.start()
        assert asked.wait(60)
        assert screen_store._LOCK.acquire(timeout=60)
        screen_store._LOCK.release()
        assert len(builds) == 1
    thread.join()
    assert len(builds) == 2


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
@pytest.mark.parametrize("bits", [8, 4])
def test_the_users_own_graph_answers_from_a_changed_weight(bits):
    layer, hidden = layer_and_hidden("cuda")
    head, graph = ScreenedHead(layer.weight, bits=bits), torch.cuda.CUDAGraph()
    head.argmax(hidden)
    with torch.cuda.graph(graph):
        tokens, counts = head.argmax(hidden), head.survivors(hidden).per_token
    for _ in range(2):
        _load(layer)
        graph.replay()
        assert_same(tokens, mtp_ops.lm_head_argmax(hidden, layer.weight))
        assert counts.min() == ROWS
    head.refresh()
    graph.replay()
    assert counts.max() < ROWS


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
