"""Each test asserts both what was rewritten and that the result is eager's."""

import heads
import oracle
import pytest
import torch
from heads import WIDTH, Head, check, compiled, inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor.fx_passes import pad_mm

import compile_passes
from compile_passes.passes.argmax import MIN_WIDTH

pytestmark = pytest.mark.codegen_optional

BOTH = {"eh_proj": 1, "lm_head_argmax": 1}
HEAD = {"lm_head_argmax": 1}
PICKS = {
    "argmax": lambda logits: (logits.argmax(-1),),
    "keepdim": lambda logits: (torch.argmax(logits, dim=logits.dim() - 1, keepdim=True),),
    "max": lambda logits: tuple(logits.max(-1))[::-1],
    "max_keepdim": lambda logits: (logits.max(dim=-1, keepdim=True).indices,),
    "topk": lambda logits: tuple(logits.topk(1))[::-1],
}
ROW_VIEWS = {
    "all": lambda x: x,
    "last": lambda x: x[..., -1:, :],
    "select": lambda x: x[..., -1, :],
    "stepped": lambda x: x[::2],
    "flat": lambda x: x.reshape(-1, x.shape[-1]),
    "swapped": lambda x: x.unsqueeze(0).transpose(0, 1),
}


def assert_like_eager(ours, eager):
    """Equal to within the roundings of the dtype, which a wrong eps, order or weight exceeds."""
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
    torch.testing.assert_close(ours, eager, rtol=0.02, atol=0.02)


@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    norm=st.sampled_from(heads.NORMS),
    dtype=oracle.dtypes,
    leading=st.sampled_from([(5,), (2, 3), (1, 4), (3, 1)]),
    eps=st.permutations([1e-6, 0.3, 2.0]),
    bias=st.booleans(),
    gather=st.booleans(),
    hidden_first=st.booleans(),
    view=st.sampled_from(sorted(ROW_VIEWS)),
    view_the_logits=st.booleans(),
    vocabulary=st.sampled_from([slice(None), slice(100), slice(8, -3)]),
    widen=st.booleans(),
    pick=st.sampled_from(sorted(PICKS)),
    return_logits=st.booleans(),
    shapes=st.sampled_from(["static", "marked", "dynamic"]),
)
def test_generated_heads(
    device, norm, dtype, leading, eps, bias, gather, hidden_first, view, view_the_logits,
    vocabulary, widen, pick, return_logits, shapes,
):  # fmt: skip
    torch._dynamo.reset()
    torch.manual_seed(0)
    head = Head(norm, eps, bias).to(device, dtype)

    def stem(source, hidden):
        halves = [head.enorm(head.embed(source) if gather else source), head.hnorm(hidden)]
        return head.eh_proj(torch.cat(halves[::-1] if hidden_first else halves, dim=-1))

    def logits_of(state):
        normed = head.norm(state)
        if view_the_logits:
            logits = ROW_VIEWS[view](head.lm_head(normed))
        else:
            logits = head.lm_head(ROW_VIEWS[view](normed))
        return logits[..., vocabulary].float() if widen else logits[..., vocabulary]

    def model(source, hidden):
        state = stem(source, hidden)
        logits = logits_of(state)
        return state, PICKS[pick](logits), logits if return_logits else None

    ours = heads.compiled(model, dynamic=shapes == "dynamic" or None)
    grown = tuple(size + 2 * (size > 1 and shapes != "static") for size in leading)
    with compile_passes.record() as report:
        for shape in (leading, grown, grown, grown):
            ids, hidden = inputs(*shape, dtype=dtype, device=device)
            source = ids if gather else torch.randn_like(hidden)
            for dim, size in enumerate(shape):
                if shapes == "marked" and size > 1:
                    torch._dynamo.mark_dynamic(source, dim)
                    torch._dynamo.mark_dynamic(hidden, dim)
            state, (tokens, *values), logits = ours(source, hidden)

            assert_like_eager(state, stem(source, hidden))
            expected = logits_of(state)
            assert tokens.shape == PICKS[pick](expected)[0].shape
            best = expected.amax(-1, keepdim=True)
            chosen = expected.gather(-1, tokens.reshape(best.shape))
            torch.testing.assert_close(chosen, best, rtol=4 * oracle.roundoff(dtype), atol=0)
            if values:
                assert_like_eager(values[0], PICKS[pick](expected)[1])
            if return_logits:
                assert_like_eager(logits, expected)
    assert (report.fusions, report.misses, report.pieces) == (BOTH, [], 1)


@pytest.mark.parametrize("norm", heads.NORMS)
@pytest.mark.many_cases
def test_each_spelling_rounds_as_eager_does(device, norm):
    head = Head(norm).to(device, torch.bfloat16)

    def model(hidden):
        normed = head.norm(hidden)
        return normed, head.lm_head(normed).argmax(-1)

    _, hidden = inputs(8, 8, dtype=torch.bfloat16, device=device)
    with compile_passes.record() as report:
        normed, _ = heads.compiled(model, dynamic=True)(hidden)
    assert (report.fusions, report.misses) == (HEAD, [])
    # On the GPU, nn.RMSNorm's own kernel sums in another order; a wrong style changes a quarter.
    assert (normed != model(hidden)[0]).float().mean() < 0.005


def test_the_gather_and_the_logits_leave_the_graph(device):
    head = Head().to(device)
    targets = []

    def remember_targets(graph):
        targets.extend(str(node.target) for node in graph.nodes if node.op == "call_function")

    check(head, *inputs(2, 3, device=device), post_grad_custom_post_pass=remember_targets)
    computing = [name for name in targets if "reshape" not in name and "squeeze" not in name]
    assert computing == ["mtp.eh_proj.default", "mtp.lm_head_argmax.default"]


def _normed_and_tokens(head, hidden):
    normed = head.norm(hidden)
    return normed * 2, head.lm_head(normed).argmax(-1)


def _all_logits_and_last_token(head, hidden):
    logits = head.logits(hidden)
    return logits.softmax(-1), logits[:, -1].max(-1), logits.size(1)


def _two_picks(head, hidden):
    logits = head.logits(hidden)
    return logits.argmax(-1), logits[:, 0].argmax(-1)


@pytest.mark.parametrize(
    "model",
    [
        _normed_and_tokens,
        _all_logits_and_last_token,
        _two_picks,
        lambda head, hidden: head.lm_head(hidden).argmax(-1),
        lambda head, hidden: head.logits(hidden[0, 0]).argmax(),
        lambda head, hidden: head.logits(hidden[:1, :1]).argmax(),
        lambda head, hidden: head.logits(hidden.transpose(0, 1)).argmax(-1),
        lambda head, hidden: head.lm_head(hidden[:, :0]).argmax(-1),
        lambda head, hidden: (hidden.transpose(0, 1) @ head.lm_head.weight.data.T).argmax(-1),
        lambda head, hidden: (hidden @ head.eh_proj.weight).argmax(-1),
        lambda head, hidden: (hidden @ head.embed.weight.T + head.lm_head.bias).argmax(-1),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.many_cases
def test_head_variants(device, model, dynamic):
    report = check(
        model, Head(bias=True).to(device), inputs(2, 3, device=device)[1], dynamic=dynamic
    )
    assert report.fusions == HEAD


@pytest.mark.codegen
def test_tokens_of_some_rows_are_contiguous(device):
    head = Head().to(device)

    def model(hidden):
        logits = head.logits(hidden)
        return logits, *logits[:, :-1].max(-1)

    _, values, tokens = heads.compiled(model)(inputs(2, 3, device=device)[1])
    assert values.stride() == tokens.stride() == (2, 1)


def test_autocast_fuses_the_head_and_explains_the_rest():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        report = compile_passes.explain(Head(), *inputs(3))
    assert report.fusions == HEAD
    assert any(miss.startswith("eh_proj") and "autocast" in miss for miss in report.misses)


@pytest.mark.compat
@pytest.mark.codegen
def test_a_draft_loop_fuses_every_step(device):
    def model(head, ids, hidden):
        drafts = []
        for _ in range(3):
            hidden = head.norm(head.stem(ids, hidden))
            ids = head.lm_head(hidden).argmax(-1)
            drafts.append(ids)
        return torch.stack(drafts, 1)

    report = check(model, Head().to(device), *inputs(4, device=device))
    assert (report.fusions, report.misses) == ({"eh_proj": 3, "lm_head_argmax": 3}, [])


def test_stem_with_unequal_widths_and_a_slice(device):
    head, narrow = Head().to(device), heads.GemmaNorm(8, 1e-5).to(device)

    def model(ids, hidden):
        joined = torch.cat([head.enorm(head.embed(ids)), narrow(hidden[..., :8])], -1)
        return joined[:, 1:] @ head.eh_proj.weight[:, : WIDTH + 8].T

    assert check(model, *inputs(2, 3, device=device)).fusions == {"eh_proj": 1}


def _norm_with(head, x, variance):
    return x * torch.rsqrt(variance + 1e-6) * head.norm.weight


def _shared_norm(head, x):
    normed = head.enorm(x)
    return normed, head.eh_proj(torch.cat([normed, head.hnorm(x)], -1))


def _shared_concat(head, x):
    joined = torch.cat([head.enorm(x), head.hnorm(x)], -1)
    return joined, head.eh_proj(joined)


def _shared_norm_then_slice(head, x):
    normed = head.norm(x)
    return normed, head.lm_head(normed[-1:]).argmax(-1)


def _weight_from_the_norm(head, x):
    normed = head.norm(x)
    return (normed @ normed.T).argmax(-1)


def _shared_logits_then_slice(head, x):
    logits = head.logits(x)
    return logits, logits[:, :9].argmax(-1)


def _stem_of(first):
    return lambda head, x: head.eh_proj(torch.cat([first(head, x), head.hnorm(x)], -1))


def _head_of(norm):
    return lambda head, x: head.lm_head(norm(head, x)).argmax(-1)


WRONG_NORMS = {
    "mean is over dimensions": lambda h, x: _norm_with(h, x, x.pow(2).mean(0, keepdim=True)),
    "does not keep the last": lambda h, x: _norm_with(h, x, x.pow(2).mean(-1)),
    "not of the squares of the": lambda h, x: _norm_with(h, x, x.pow(4).mean(-1, keepdim=True)),
    "the tensor that it scales": lambda h, x: _norm_with(h, x, (x + 1).pow(2).mean(-1, True)),
    "is not mean": lambda h, x: _norm_with(h, x, x.pow(2).sum(-1, keepdim=True)),
    "eps is not a constant": lambda h, x: (
        x * torch.rsqrt(x.pow(2).mean(-1, True) + h.norm.weight.abs()) * h.norm.weight
    ),
    "weight is not a vector": lambda h, x: h.norm.unit(x) * h.norm.weight[:, None],
    "ends in `add`": lambda h, x: h.norm(x) + 1,
    "not of the form": lambda h, x: h.norm(x) * 2,
}
NEAR_MISSES = [
    *((reason, _stem_of(norm), {}) for reason, norm in WRONG_NORMS.items()),
    *((reason, _head_of(norm), HEAD) for reason, norm in WRONG_NORMS.items()),
    ("first norm's result has other users", _shared_norm, {}),
    ("concat has other users", _shared_concat, {}),
    ("not along the last", lambda h, x: h.lm_head(torch.cat([h.enorm(x), h.hnorm(x)])), {}),
    ("has 3 parts", lambda h, x: torch.cat([h.norm(x), x, x], 1) @ x.repeat(3, 1), {}),
    ("takes a slice of it", _shared_norm_then_slice, HEAD),
    ("weight is computed from", _weight_from_the_norm, HEAD),
    ("before the vocabulary is sliced", _shared_logits_then_slice, {}),
    ("`div` comes between", lambda h, x: (h.logits(x) / -2).argmax(-1), {}),
    ("`add` comes between", lambda h, x: (h.logits(x) + x[:, :1]).argmax(-1), {}),
    ("`permute` comes between", lambda h, x: h.logits(x).T.argmax(-1), {}),
    ("`reshape` comes between", lambda h, x: h.logits(x).view(-1, 10).argmax(-1), {}),
    ("a cast to torch.int32", lambda h, x: h.logits(x).int().argmax(-1), {}),
    ("not over the last", lambda h, x: h.logits(x).argmax(0), {}),
    ("not over the last", lambda h, x: h.logits(x).argmax(), {}),
    ("an alpha or a beta", lambda h, x: torch.addmm(x[0], x, x, alpha=-1).argmax(-1), {}),
    ("not a bias vector", lambda h, x: torch.addmm(x, x, x).argmax(-1), {}),
    ("a weight for each", lambda h, x: (x.view(2, 16, -1) @ x.view(2, -1, 16)).argmax(-1), {}),
    ("do not take torch.float64", lambda h, x: (x.double() @ x.double()).argmax(-1), {}),
]


@pytest.mark.parametrize(("reason", "model", "fusions"), NEAR_MISSES)
@pytest.mark.many_cases
def test_near_misses_stay_correct_and_say_why(reason, model, fusions):
    # Square, so that a mistaken axis still has the right size.
    report = check(model, Head(), inputs(WIDTH)[1])
    assert report.fusions == fusions
    [miss] = report.misses
    assert reason in miss
    assert "test_rewrites.py:" in miss


def test_a_norm_in_half_precision_is_left_alone():
    head = Head().bfloat16()
    model = _stem_of(lambda h, x: _norm_with(h, x, x.pow(2).mean(-1, keepdim=True)))
    report = compile_passes.explain(model, head, inputs(3, dtype=torch.bfloat16)[1])
    assert report.fusions == {}
    assert "computed in torch.bfloat16, not in fp32" in report.misses[0]


@pytest.mark.parametrize(
    "pick",
    [
        lambda logits: logits.argmin(-1),
        lambda logits: logits.topk(2).indices,
        lambda logits: logits.topk(1, largest=False).indices,
        lambda logits: logits.max(-1).values,
    ],
)
def test_other_reductions_are_no_argmax(pick):
    head = Head(vocabulary=MIN_WIDTH)
    assert set(check(lambda x: pick(head.logits(x)), inputs(3)[1]).fusions) <= {"topk"}


@pytest.mark.parametrize("pick", sorted(PICKS))
def test_wide_argmax_after_a_processor(device, pick):
    head = Head(vocabulary=MIN_WIDTH).to(device)
    report = check(lambda x: PICKS[pick](head.logits(x) * -2), inputs(2, 3, device=device)[1])
    assert report.fusions == {"argmax": 1}


@pytest.mark.compat
@pytest.mark.codegen
def test_argmax_of_existing_logits(device):
    logits = torch.randn(MIN_WIDTH, 3, device=device).bfloat16().T
    logits[1, 77] = float("nan")
    assert check(lambda x: x.float().argmax(-1), logits, dynamic=True).fusions == {"argmax": 1}
    assert check(lambda x: x[0, :9].argmax(-1), logits).fusions == {}


def test_a_narrowing_cast_makes_its_ties(device):
    logits = torch.ones(1, MIN_WIDTH, device=device)
    logits[0, 9] += 2**-12
    assert check(lambda x: x.bfloat16().argmax(-1), logits).fusions == {"argmax": 1}


@pytest.mark.compat
def test_a_changed_eps_is_honoured():
    head, arguments = Head(), inputs(4)
    ours = heads.compiled(lambda *args: head.stem(*args), dynamic=True)
    for eps in (1e-6, 5.0):
        head.hnorm.eps = eps
        with compile_passes.record() as report:
            torch.testing.assert_close(ours(*arguments), head.stem(*arguments))
        assert report.fusions == {"eh_proj": 1}


@pytest.mark.codegen
def test_an_input_is_read_before_it_is_overwritten(device):
    head = Head().to(device)

    def model(ids, hidden):
        tokens = head(ids, hidden)
        hidden.copy_(head.stem(ids, hidden))
        ids.copy_(tokens)
        return tokens

    eager = inputs(4, device=device)
    ours, function = [tensor.clone() for tensor in eager], heads.compiled(model)
    for _ in range(4):
        torch.testing.assert_close((function(*ours), *ours), (model(*eager), *eager))


@pytest.mark.compat
@pytest.mark.parametrize("padding", [True, False])
def test_inductor_pads_only_the_matmuls_that_are_left(device, monkeypatch, padding):
    for gpu_check in ("check_device", "has_triton", "has_triton_for_device", "_pad_pass_measured"):
        monkeypatch.setattr(pad_mm, gpu_check, lambda *_: True, raising=False)
    head, other = Head().to(device), torch.nn.Linear(heads.WIDTH, 7, device=device)

    def model(ids, hidden):
        return head(ids, hidden), other(hidden), hidden @ other.weight.T

    graphs, arguments = [], inputs(3, device=device)
    ours = heads.compiled(
        model,
        shape_padding=padding,
        force_shape_pad=True,
        post_grad_custom_post_pass=lambda graph: graphs.append(str(graph)),
    )
    with compile_passes.record() as report:
        torch.testing.assert_close(ours(*arguments), model(*arguments))
    assert (report.fusions, report.misses) == ({"eh_proj": 1, "lm_head_argmax": 1}, [])
    assert ("constant_pad_nd" in graphs[0]) == padding


@pytest.mark.codegen
def test_the_late_padding_drops_no_cast():
    ours = heads.compiled(lambda x: x.bfloat16().float().half())
    assert ours(torch.tensor([257.0, 1.0])).tolist() == [256, 1]


@pytest.mark.codegen
def test_compiled_picks_are_eagers_on_nan_and_on_views(device):
    def picks(narrow, wide, transposed, last, weight):
        tokens = [(hidden @ weight.T).argmax(-1) for hidden in (transposed, last)]
        return narrow.argmax(-1), wide.argmax(-1), *tokens

    narrow = torch.tensor([[torch.nan, 4.6], [4.6, torch.nan]], device=device)
    wide = torch.nn.functional.pad(narrow, [0, MIN_WIDTH])
    hidden, weight = (torch.randint(-3, 4, s).float().to(device) for s in ((4, 3, 32), (130, 32)))
    hidden[1] = torch.nan
    transposed = hidden[:, 0].T.contiguous().T
    report = check(picks, narrow, wide, transposed, hidden[:, -1], weight)
    assert report.fusions == {"argmax": 1, "lm_head_argmax": 2}


@pytest.mark.codegen
def test_a_compiled_head_rounds_before_it_compares(device):
    hidden = torch.ones(1, 2, dtype=torch.bfloat16, device=device)
    weight = hidden.new_tensor([[1, 0], [1, 2**-9]])
    with compile_passes.record() as report:
        assert compiled(lambda h, w: (h @ w.T).float().argmax(-1))(hidden, weight).item() == 0
    assert report.fusions == {"lm_head_argmax": 1}


@pytest.mark.codegen
@pytest.mark.parametrize(
    "norm", [heads.LlamaNorm, heads.GemmaNorm, heads.TorchNorm, heads.FunctionalNorm]
)
@pytest.mark.many_cases
def test_a_spelling_fuses_with_any_dimensions_and_eps(norm):
    models = [Head(norm, [eps] * 3) for eps in (1e-5, 1e-6)]

    def every_case(*batches):
        logits = [head.logits(head.stem(*batch)) for head in models for batch in batches]
        return logits, [each.argmax(-1) for each in logits]

    # Small enough for a wrong eps to show.
    batches = [(ids, hidden / 1000) for ids, hidden in (inputs(5), inputs(2, 3))]
    report = check(every_case, *batches)
    assert (report.fusions, report.misses) == ({"eh_proj": 4, "lm_head_argmax": 4}, [])
