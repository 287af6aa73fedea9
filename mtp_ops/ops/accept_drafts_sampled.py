"""Rejection sampling from logits: the tokens follow the target's distribution for any drafter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.ops import _batch, _checks, _cuda, _library
from mtp_ops.ops._batch import Accepted, DraftBatch


def accept_drafts_sampled(
    logits: Tensor,
    draft_tokens: Tensor,
    *,
    draft_probs: Tensor | None = None,
    temperature: float | Sequence[float] | Tensor = 1.0,
    top_k: int | Sequence[int] | Tensor = 0,
    top_p: float | Sequence[float] | Tensor = 1.0,
    num_contexts: int = 0,
    generator: torch.Generator | None = None,
    uniforms: Tensor | None = None,
) -> Accepted:
    """Shapes and results as for :func:`accept_drafts`.

    ``draft_probs`` ``[G, K, V]`` is what the drafts were drawn from; leave it out for drafts that
    were picked, as by an argmax. Temperature, top-k and top-p apply to the target in that order,
    and each is a number or has a value for each request. Logits that tie at a cut are all kept.
    Temperature 0 gives the argmax, and so does a row whose top logit is NaN or infinite.

    ``uniforms`` ``[B, K + 1]`` are the random numbers in [0, 1): column j tests draft j, and column
    K draws the last token. Without them they are drawn from ``generator``, which does not compile.
    """
    _checks.tensors(logits=logits, draft_tokens=draft_tokens)
    _checks.optional_tensors(draft_probs=draft_probs, uniforms=uniforms)
    contexts = _checks.integer("num_contexts", num_contexts)
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, got {generator!r}")
    temperatures, temperature = _setting(temperature, check_temperature, 1.0, logits)
    top_ks, top_k = _setting(top_k, check_top_k, 0, logits)
    top_ps, top_p = _setting(top_p, check_top_p, 1.0, logits)
    if uniforms is None:
        _checks.dimensions("draft_tokens", draft_tokens, "G", "K")
        shape = (contexts + draft_tokens.shape[0], draft_tokens.shape[1] + 1)
        if generator is None:
            uniforms = torch.rand(shape, dtype=torch.float32, device=logits.device)
        else:
            drawn = torch.rand(
                shape, dtype=torch.float32, device=generator.device, generator=generator
            )
            uniforms = drawn.to(logits.device)
    elif generator is not None:
        raise ValueError("give either generator or uniforms, got both")
    return torch.ops.mtp.accept_drafts_sampled(
        logits,
        draft_tokens,
        uniforms,
        draft_probs,
        temperatures,
        top_ks,
        top_ps,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        num_contexts=contexts,
    )


def check_temperature(value: object) -> float:
    temperature = _checks.number("temperature", value)
    if not temperature >= 0:
        raise ValueError(f"temperature must not be negative, got {value}")
    return temperature


def check_top_k(value: object) -> int:
    return min(_checks.integer("top_k", value), _checks.MAX_SIZE)


def check_top_p(value: object) -> float:
    top_p = _checks.number("top_p", value)
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {value}")
    return top_p


def _setting(
    value: object, check: Callable[[object], Any], neutral: float, logits: Tensor
) -> tuple[Tensor | None, Any]:
    """As the op takes it: a value for each request, or else one number."""
    if isinstance(value, Tensor):
        return value, neutral
    if isinstance(value, list | tuple):
        dtype = torch.float32 if isinstance(neutral, float) else torch.int32
        return torch.tensor(
            [check(each) for each in value], dtype=dtype, device=logits.device
        ), neutral
    return None, check(value)


class _Call(NamedTuple):
    logits: Tensor
    batch: DraftBatch
    uniforms: Tensor
    draft_probs: Tensor | None
    temperatures: Tensor | None
    top_ks: Tensor | None
    top_ps: Tensor | None
    temperature: float
    top_k: int
    top_p: float

    def draft_rows(self) -> Tensor | None:
        """fp32 ``[G * K, V]``. Rounded to 16 bits, a row no longer sums to 1 as its draws did."""
        if self.draft_probs is None:
            return None
        rows = self.draft_probs.flatten(0, 1)
        if rows.dtype == torch.float32:
            return rows
        return rows / rows.sum(1, keepdim=True, dtype=torch.float32)


def _checked(
    logits: Tensor,
    draft_tokens: Tensor,
    uniforms: Tensor,
    draft_probs: Tensor | None = None,
    temperatures: Tensor | None = None,
    top_ks: Tensor | None = None,
    top_ps: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    num_contexts: int = 0,
) -> _Call:
    _batch.check_logits(logits)
    batch = DraftBatch.checked("logits", logits, draft_tokens, num_contexts)
    _checks.dtype_in("uniforms", uniforms, _checks.VALUE_DTYPES)
    _checks.shape("uniforms", uniforms, (batch.requests, batch.width), "to be [B, K + 1]")
    if draft_probs is not None:
        _checks.dtype_in("draft_probs", draft_probs, _checks.VALUE_DTYPES)
        shape = (*draft_tokens.shape, logits.shape[1])
        _checks.shape("draft_probs", draft_probs, shape, "to match draft_tokens and logits")
    settings = {"temperature": temperatures, "top_k": top_ks, "top_p": top_ps}
    for name, each in settings.items():
        if each is not None:
            floats = (*_checks.VALUE_DTYPES, torch.float64)
            _checks.dtype_in(name, each, _checks.ID_DTYPES if name == "top_k" else floats)
            _checks.shape(name, each, (batch.requests,), "to match the requests")
    _checks.same_device("logits", logits, uniforms=uniforms, draft_probs=draft_probs, **settings)
    return _Call(
        logits, batch, uniforms, draft_probs, temperatures, top_ks, top_ps,
        check_temperature(temperature), check_top_k(top_k), check_top_p(top_p),
    )  # fmt: skip


def _target_probabilities(call: _Call) -> Tensor:
    """float64 ``[rows, V]``."""
    batch, logits = call.batch, call.logits.double()
    width = logits.shape[1]

    def column(each: Tensor | None, number: float) -> Tensor:
        if each is None:
            return logits.new_full((len(logits), 1), number)
        return batch.per_row(each[:, None].expand(-1, batch.width))[:, None].double()

    top, best = logits.max(1, keepdim=True)
    temperature = column(call.temperatures, call.temperature)
    weights = ((logits - top) / temperature).exp().where(logits > -torch.inf, 0.0)
    if call.top_ks is not None or call.top_ps is not None or call.top_k or call.top_p < 1:
        top_k, top_p = column(call.top_ks, call.top_k).long(), column(call.top_ps, call.top_p)
        ranked, order = logits.sort(1, descending=True)
        kept = top_k.where(top_k > 0, width).clamp(max=width)
        weights = weights.where(logits >= ranked.gather(1, kept - 1), 0.0)
        running = weights.gather(1, order).cumsum(1)
        last = (running < top_p * running[:, -1:]).sum(1, keepdim=True).clamp(max=width - 1)
        weights = weights.where((logits >= ranked.gather(1, last)) | ~(top_p < 1), 0.0)
    one_hot = torch.zeros_like(weights).scatter_(1, best, 1.0)
    sampled = (temperature > 0) & top.isfinite()
    return torch.where(sampled, weights / weights.sum(1, keepdim=True), one_hot)


def _reference(call: _Call) -> Accepted:
    batch, target = call.batch, _target_probabilities(call)
    uniforms = call.uniforms.double().nan_to_num(0.0).clamp(0, 1)
    draft = batch.per_row(batch.draft_grid())[:, None]
    column = draft.clamp(0, target.shape[1] - 1)
    is_token = column == draft
    proposal = torch.zeros_like(target)
    if (draft_rows := call.draft_rows()) is None:
        proposal.scatter_(1, column, 1.0)
    else:
        judging = proposal[batch.contexts :].unflatten(0, (batch.drafts.shape[0], batch.width))
        judging[:, :-1] = draft_rows.where(draft_rows > 0, 0.0).view(judging[:, :-1].shape)
    bar = batch.per_row(uniforms)[:, None] * proposal.gather(1, column)
    passed = batch.leading(batch.grid((is_token & (bar < target.gather(1, column)))[:, 0]))

    rows = batch.grid(torch.arange(len(target), device=target.device))
    row = rows.gather(1, passed[:, None])[:, 0]
    residual = (target[row] - proposal[row].where(is_token[row], 0.0)).clamp(min=0)
    # Rounding can reject a draft where nothing is left over.
    weights = residual.where(residual.sum(1, keepdim=True) > 0, target[row])
    running = torch.nn.functional.pad(weights.cumsum(1), (1, 0))
    reached = (weights > 0) & (running[:, :-1] <= uniforms[:, -1:] * running[:, -1:])
    columns = torch.arange(target.shape[1], device=target.device)
    return batch.results(passed, (columns * reached).amax(1))


def _kernel(call: _Call) -> Accepted:
    batch, logits = call.batch, call.logits
    results = batch.allocate()
    if not batch.requests:
        return results
    draft_rows = call.draft_rows()
    temperatures, top_ps = (
        None if each is None else each.float().contiguous()
        for each in (call.temperatures, call.top_ps)
    )
    sampling = _cuda.extension.Sampling(
        _cuda.values(call.uniforms),
        _cuda.values(draft_rows),
        _cuda.address(temperatures),
        call.temperature,
        _cuda.ids(call.top_ks),
        call.top_k,
        _cuda.address(top_ps),
        call.top_p,
    )
    scratch = batch.scratch(logits)
    with _cuda.launching(logits) as queue:
        _cuda.extension.accept_drafts_sampled(
            queue, _cuda.values(logits), batch.native(results), sampling, scratch.data_ptr()
        )
    return results


_library.register(
    "accept_drafts_sampled(Tensor logits, Tensor draft_tokens, Tensor uniforms,"
    " Tensor? draft_probs=None, Tensor? temperatures=None, Tensor? top_ks=None,"
    " Tensor? top_ps=None, *, float temperature=1.0, SymInt top_k=0, float top_p=1.0,"
    " SymInt num_contexts=0) -> (Tensor, Tensor)",
    _checked,
    fake=lambda call: call.batch.allocate(),
    reference=_reference,
    kernel=_kernel,
)
