"""Splitting and capture. Without a GPU, the graphs are simulated."""

import threading

import pytest
import simulated_graphs
import torch
from heads import Head, check, compiled, inputs

import compile_passes
from compile_passes.piecewise import capture
from compile_passes.piecewise.capture import MAX_COPIED_INPUT_BYTES

pytestmark = pytest.mark.codegen_optional

CALLS = []


def _define(schema, function, fake, *tags):
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pieces::{name}", fake, lib=_LIBRARY)


def _counted(x):
    CALLS.append(None)
    return x * 2


def _bump(x):
    x.add_(1)


_LIBRARY = torch.library.Library("pieces", "DEF")
_define("counted(Tensor x) -> Tensor", _counted, torch.empty_like)
_define("unsafe(Tensor x) -> Tensor", _counted, torch.empty_like, torch.Tag.cudagraph_unsafe)
_define("syncing(Tensor x) -> Tensor", lambda x: x + x.sum().item(), torch.empty_like)
_define("pair(Tensor x) -> (Tensor, Tensor)", *[lambda x: (x + 1, x * 3)] * 2)
_define("bump(Tensor(a!) x) -> ()", _bump, lambda x: None)
ops = torch.ops.pieces
SPLIT = ["pieces::counted", "pieces::pair", "pieces::bump"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        simulated_graphs.install(monkeypatch)
    return request.param


@pytest.mark.codegen
@pytest.mark.parametrize(
    ("op", "split_ops"),
    [
        (ops.counted, ["pieces::counted"]),
        (ops.counted.default, ["pieces.counted.default"]),
        (ops.counted, [ops.counted.default]),
        (ops.unsafe, []),
    ],
)
def test_a_split_op_runs_on_every_call(device, op, split_ops):
    head = Head().to(device)

    def model(ids, hidden):
        return head.logits(op(head.stem(ids, hidden))).argmax(-1)

    CALLS.clear()
    report = check(model, *inputs(3, device=device), split_ops=split_ops)
    assert len(CALLS) == 6  # three of eager's
    assert (report.pieces, report.fusions) == (2, {"eh_proj": 1, "lm_head_argmax": 1})
    assert "eager: pieces::" in str(report)
    assert report.captures == 2, report


def _sizes_cross(x, scale):
    size, rows = x.size(), x.size(0) * 2
    halves = (x * scale).chunk(2, -1)
    first, second = ops.pair(halves[0].sin())
    joined = torch.cat([first + second, halves[1]], -1)
    return (joined.view(size) * scale).view(rows, -1)


def _under_autocast(x, scale):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        return ops.counted(x @ x.T) @ x


def _attention(x, scale):
    x = x[None, None] + 1
    return torch.nn.functional.scaled_dot_product_attention(x, x, x) * scale


def _writes_a_view_of_a_temporary(x, scale):
    buffer = x.sin()
    row = buffer[0]
    row.mul_(ops.counted(x)[0])
    ops.bump(row)
    return buffer * scale


def _reshapes_in_place(x, scale):
    y = ops.counted(x.sin())
    z = y * 2
    y.unsqueeze_(0)
    return ops.counted(z) + y


def _branches(x, scale):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1


def _data_dependent(x, scale):
    return (x * 2)[x > 0].sum() + x


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("model", "pieces"),
    [
        (_sizes_cross, 2),
        (_under_autocast, 2),
        (_attention, 2),
        (_writes_a_view_of_a_temporary, 3),
        (_reshapes_in_place, 1),
        (_branches, 3),
        (_data_dependent, 3),
        (lambda x, scale: ops.counted(x), 0),
    ],
)
@pytest.mark.many_cases
def test_awkward_splits(device, model, pieces, dynamic):
    ours = compiled(model, dynamic, split_ops=[*SPLIT, "aten::scaled_dot_product_attention"])
    calls = [(5, 2.0)] * 3 + [(7, 2.0), (5, 3.0)] * (3 if dynamic else 0)
    for rows, scale in calls:
        x = torch.randn(rows, 8, device=device)
        with compile_passes.record() as report:
            torch.testing.assert_close(ours(x, scale), model(x, scale))
        assert report.pieces == pieces, report


@pytest.mark.parametrize("split_ops", [[], SPLIT])
def test_results_outlive_later_calls(device, split_ops):
    def model(x):
        return ops.counted(x + 1).sin(), x.cos()

    ours, xs = compiled(model, split_ops=split_ops), torch.randn(5, 4, device=device).unbind()
    with compile_passes.record() as report:
        results = [ours(x) for x in xs]
    torch.testing.assert_close(results, [model(x) for x in xs])
    assert report.captures == (2 if split_ops else 1), report


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("split_ops", [[], SPLIT])
@pytest.mark.parametrize(
    "write",
    [
        lambda state: state.add_(1),
        lambda state: state.data.add_(1),
        lambda state: state[:].add_(1),
        lambda state: ops.bump(state),
    ],
)
def test_state_changes_once_a_call(device, write, split_ops, mode):
    def model(x, state):
        write(state)
        return ops.counted(x * state) + state

    with mode(), compile_passes.record() as report:
        ours = compiled(model, split_ops=split_ops)
        x, *states = torch.ones(3, device=device), *(torch.zeros(3, device=device) for _ in "ab")
        for call in range(1, 5):
            for state in states:
                assert ours(x, state).tolist() == [3 * call] * 3
                assert state.tolist() == [call] * 3
    assert report.captures > 0, report


def test_a_replay_bumps_the_version_of_what_it_writes(device):
    ours, state = compiled(lambda state: state.add_(1).sum()), torch.zeros(3, device=device)
    for _ in range(4):
        before = state._version
        ours(state)
        assert state._version > before


@pytest.mark.codegen
def test_aliases_are_kept(device):
    def model(x):
        doubled = x * 2
        return x[1:], x.view(torch.int32), doubled, doubled.T, doubled[0]

    ours = compiled(model)
    for x in [torch.randn(3, 4, device=device) for _ in range(4)]:
        results = ours(x)
        torch.testing.assert_close(results, model(x))
        tail, bits, doubled, transposed, row = results
        assert (tail.data_ptr(), bits.data_ptr()) == (x[1:].data_ptr(), x.data_ptr())
        assert doubled.data_ptr() == transposed.data_ptr() == row.data_ptr()


def test_inputs_that_share_written_memory(device):
    def model(whole, part):
        whole.add_(1)
        return part * 2

    ours, state = compiled(model), torch.zeros(4, device=device)
    for call in range(1, 5):
        assert ours(state[:], state[2:]).tolist() == [2 * call] * 2


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[:, -1], lambda x: x[:1].expand(5, 4), lambda x: x[1:, 1:]]
)
def test_strided_inputs(device, view):
    ours = compiled(lambda x: x * 2)
    with compile_passes.record() as report:
        for x in [torch.randn(3, 4, device=device) for _ in range(4)]:
            torch.testing.assert_close(ours(view(x)), view(x) * 2)
    assert report.captures == 1, report


def test_each_instance_uses_its_own_weights(device):
    models = [Head().to(device) for _ in range(2)]
    pairs = [(compiled(model), model) for model in models]
    with compile_passes.record() as report:
        for step in range(6):
            if step == 3:
                models[0].load_state_dict(Head().state_dict())
                models[1].lm_head.weight = torch.nn.Parameter(-models[1].lm_head.weight)
            for ours, model in pairs:
                arguments = inputs(9, device=device)
                assert torch.equal(ours(*arguments), model(*arguments))
    assert report.pieces == 1
    assert report.captures > 0, report


@pytest.mark.compat
def test_no_grad_inside_the_model(device):
    head = Head().to(device)

    @torch.no_grad()
    def model(ids, hidden):
        return head.logits(ops.counted(head.stem(ids, hidden))).max(-1)

    with torch.enable_grad():
        report = check(model, *inputs(3, device=device), split_ops=SPLIT)
        assert torch.is_grad_enabled()
    assert report.fusions == {"eh_proj": 1, "lm_head_argmax": 1}
    assert report.captures == 2, report


def test_a_lasting_change_of_grad_mode(device):
    def model(x):
        torch.set_grad_enabled(True)
        return x + 1

    ours = compiled(model)
    for _ in range(3):
        torch.set_grad_enabled(False)
        ours(torch.ones(1, device=device))
        assert torch.is_grad_enabled()


def test_random_numbers_are_fresh(device):
    ours, x = compiled(lambda x: x + torch.rand_like(x)), torch.zeros(8, device=device)
    assert len({tuple(ours(x).tolist()) for _ in range(5)}) == 5


@pytest.mark.parametrize("limit", [0, 2])
def test_captures_are_bounded(device, limit):
    head = Head().to(device)
    ours = compiled(head, dynamic=True, max_captures=limit)
    with compile_passes.record() as report:
        for count in [2, 3, 4, 5, 70, 300] * 3:
            arguments = inputs(count, device=device)
            assert torch.equal(ours(*arguments), head(*arguments))
    assert report.captures == limit


@pytest.mark.compat
@pytest.mark.parametrize(
    ("model", "captures"),
    [
        (lambda x, n: (n + 1, x * 2, 3 * (n + 1)), 1),
        (lambda x, n: (n + 1, x.clone().unsqueeze_(0)), 1),
        (lambda x, n: (n + 1, ops.unsafe(x) + 1), 1),
        (lambda x, n: (n + 1, x * n), 0),
        (lambda x, n: (n + 1, x[: n + 1] * 2), 0),
    ],
)
def test_an_int_that_only_counts_needs_no_capture_of_its_own(device, model, captures):
    ours, x = compiled(model, dynamic=True), torch.randn(20, device=device)
    with compile_passes.record() as report:
        for step in range(2, 8):
            torch.testing.assert_close(ours(x, step), model(x, step))
    assert report.captures == captures, report


def test_only_an_idle_capture_gives_way(device, monkeypatch):
    monkeypatch.setattr(capture, "MAX_IDLE_CALLS", 5)
    ours = compiled(lambda x: x * 2, dynamic=True, max_captures=1)
    sizes_captured = []
    original = capture.CudaGraph

    def recording(run, args, *rest):
        sizes_captured.append(args[0])
        return original(run, args, *rest)

    monkeypatch.setattr(capture, "CudaGraph", recording)
    for size in [2, 3] * 8 + [4] * 8:
        assert ours(torch.ones(size, device=device)).tolist() == [2] * size
    assert sizes_captured == [2, 4]


def test_a_temporary_written_earlier_is_copied_in(device):
    def model(x):
        y = x.sin()
        y += x
        return ops.counted(y) + y

    ours, kept = compiled(model, split_ops=SPLIT), []
    with compile_passes.record() as report:
        for _ in range(6):
            kept.append(torch.ones(4, device=device))  # so that addresses change
            torch.testing.assert_close(ours(kept[-1]), model(kept[-1]))
    assert report.captures == 2


def _scales_by_one(x, state):
    y = state * 1.0
    y += ops.counted(x)
    return y.sum()


def _keeps_the_old_state(x, state):
    old = state * 1
    state.add_(ops.counted(x))
    return old + 1


def _scales_a_copy_of_the_state(x, state):
    new = state.index_put((torch.arange(2, device=x.device),), x[:2])
    state.copy_(new)
    return new.mul_(ops.counted(x)) + 1


def _two_equal_temporaries(x, state):
    first = x.sin()
    second = first * 1
    second += ops.counted(x)
    return first + second


@pytest.mark.codegen
@pytest.mark.parametrize(
    "model",
    [_scales_by_one, _keeps_the_old_state, _scales_a_copy_of_the_state, _two_equal_temporaries],
)
@pytest.mark.many_cases
def test_a_split_makes_no_new_aliases(device, model):
    ours, x = compiled(model, split_ops=SPLIT), torch.randn(4, device=device)
    our_state, state = torch.ones_like(x), torch.ones_like(x)
    for _ in range(4):
        torch.testing.assert_close((ours(x, our_state), our_state), (model(x, state), state))


@pytest.mark.parametrize("dynamic", [False, True])
def test_fused_results_cross_a_split_with_eagers_strides(device, dynamic):
    head = Head().to(device)

    def model(hidden):
        logits = head.logits(hidden)[..., :100]
        tokens = logits[:, -1].argmax(-1)
        other = ops.counted(hidden)
        return logits + 1, tokens + 1, other

    report = check(model, inputs(2, 3, device=device)[1], dynamic=dynamic, split_ops=SPLIT)
    assert report.fusions == {"lm_head_argmax": 1}


@pytest.mark.cuda
class TestOnGpu:
    def test_a_large_argument_is_not_copied(self):
        weights = [torch.randn(MAX_COPIED_INPUT_BYTES // 16, 32, device="cuda") for _ in range(2)]
        check(lambda x: x @ x.T, weights[0][:8])  # cuBLAS takes its workspaces now
        ours = compiled(lambda x, weight: (x @ weight.T).argmax(-1))
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with compile_passes.record() as report:
            for weight in weights * 3:
                row = torch.randint(len(weight), ())
                weight[row] *= 100
                assert ours(weight[row][None].clone(), weight).item() == row
                weight[row] /= 100
        assert report.captures == 2
        assert torch.cuda.max_memory_allocated() - before < weights[0].nbytes

    def test_inside_the_callers_capture(self):
        head = Head().cuda()
        ours, (ids, hidden) = compiled(head), inputs(4, device="cuda")
        for _ in range(3):
            ours(ids, hidden)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tokens = ours(ids, hidden)
        for _ in range(2):
            hidden.normal_()
            graph.replay()
            assert torch.equal(tokens, head(ids, hidden))

    def test_a_hidden_sync_falls_back_and_leaves_cuda_usable(self):
        x = torch.randn(4, device="cuda")
        with pytest.warns(RuntimeWarning, match="split_ops"):
            report = check(lambda x: ops.syncing(x + 1) * 2, x)
        assert "its capture failed" in str(report)
        assert torch.rand(4, device="cuda").isfinite().all()
        torch.cuda.empty_cache()
        assert check(lambda x: x.sin(), x).captures == 1

    @pytest.mark.parametrize(
        "model",
        [
            lambda x, host: (x.sin().cpu() * 2).cuda().cos(),
            lambda x, host: x.sin() + (host + 1).cuda(),
            lambda x, host: x * host[0],
            lambda x, host: x.sin().sum().cpu(),
        ],
    )
    def test_work_on_the_host_is_repeated(self, model):
        ours, host = compiled(model), torch.zeros(4)
        for _ in range(4):
            x = torch.randn(4, device="cuda")
            torch.testing.assert_close(ours(x, host.normal_()), model(x, host))

    def test_a_counter_on_the_host(self):
        ours, counter = compiled(lambda x, counter: x * counter.add_(1)), torch.zeros(())
        for _ in range(4):
            assert ours(torch.ones(2, device="cuda"), counter.zero_()).tolist() == [1, 1]
            assert counter == 1

    def test_two_threads_on_two_streams(self):
        head = Head().to("cuda", torch.bfloat16)
        ours = compiled(head)
        batches = [inputs(4, dtype=torch.bfloat16, device="cuda") for _ in range(40)]
        expected = [ours(*batch) for batch in batches]
        torch.cuda.synchronize()
        results = {}

        def work(order):
            with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
                results[order] = [ours(*batch) for batch in batches[::order]][::order]

        threads = [threading.Thread(target=work, args=(order,)) for order in (1, -1)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        torch.cuda.synchronize()
        torch.testing.assert_close(results, {1: expected, -1: expected})

    def test_a_replay_runs_our_kernels(self):
        head = Head().to("cuda", torch.bfloat16)
        ours, arguments = compiled(head), inputs(4, dtype=torch.bfloat16, device="cuda")
        for _ in range(2):
            ours(*arguments)
        names = _profiled(lambda: ours(*arguments))
        for name in ("GraphLaunch", "rms_norm_kernel", "ProjectionEpilogue", "ArgmaxEpilogue"):
            assert name in names


def _profiled(call):
    with torch.profiler.profile() as profile:
        call()
        torch.cuda.synchronize()
    return " ".join(event.name for event in profile.events())


@pytest.mark.codegen
def test_a_drafters_replay_leaves_the_targets_results(monkeypatch, device):
    """The target is captured for four rows, and not for five."""
    monkeypatch.setattr(capture, "MAX_RESULT_BYTES", 4 * 32 * 4)
    weight = torch.randint(-2, 3, (32, 32)).float().to(device)
    target = compiled(lambda x: x @ weight, dynamic=False)
    drafter = compiled(lambda x: x @ weight @ weight[0, :, None], dynamic=False)
    for rows, captures in [(4, 2), (5, 1)]:
        batches = [torch.randint(-2, 3, (rows, 32)).float().to(device) for _ in range(4)]
        kept = []
        with compile_passes.record() as report:
            for _ in range(2):  # first, so that the target's results may lie in its temporaries
                drafter(batches[0])
            for batch in batches:
                kept.append(target(batch))
                drafter(kept[-1])
        torch.testing.assert_close(kept, [batch @ weight for batch in batches])
        assert report.captures == captures, report
