"""Holds what the sampling ops share: temperature, top-k and top-p, and their random numbers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime import bindings, checks

FloatSetting = float | Sequence[float] | Tensor
IntSetting = int | Sequence[int] | Tensor


def check_temperature(value: object) -> float:
    return checks.not_negative("temperature", value)


def check_top_k(value: object) -> int:
    return min(checks.integer("top_k", value), checks.MAX_SIZE)


def check_top_p(value: object) -> float:
    top_p = checks.number("top_p", value)
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {value}")
    return top_p


def setting(
    value: object, check: Callable[[object], Any], neutral: float, logits: Tensor
) -> tuple[Tensor | None, Any]:
    """Returns a tensor with a value for each request and ``neutral``, or None and one number."""
    if isinstance(value, Tensor):
        return value, neutral
    if isinstance(value, list | tuple):
        dtype = torch.float32 if isinstance(neutral, float) else torch.int32
        return torch.tensor(
            [check(each) for each in value], dtype=dtype, device=logits.device
        ), neutral
    return None, check(value)


def check_settings(logits: Tensor, requests: int, **settings: Tensor | None) -> None:
    for name, each in settings.items():
        if each is not None:
            floats = (*checks.VALUE_DTYPES, torch.float64)
            checks.dtype_in(name, each, checks.ID_DTYPES if name == "top_k" else floats)
            checks.shape(name, each, (requests,), "to match the requests")
    checks.same_device("logits", logits, **settings)


def given_or_drawn(
    uniforms: Tensor | None,
    generator: torch.Generator | None,
    shape: Sequence[int],
    device: torch.device,
) -> Tensor:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, got {generator!r}")
    if generator is None:
        return (
            torch.rand(shape, dtype=torch.float32, device=device) if uniforms is None else uniforms
        )
    if uniforms is not None:
        raise ValueError("give either generator or uniforms, got both")
    drawn = torch.rand(shape, dtype=torch.float32, device=generator.device, generator=generator)
    return drawn.to(device)


def dense_floats(each: Tensor | None) -> Tensor | None:
    return None if each is None else each.float().contiguous()


class Filters(NamedTuple):
    """Each tensor has a value for each request, and each number serves if its tensor is absent."""

    temperatures: Tensor | None
    top_ks: Tensor | None
    top_ps: Tensor | None
    temperature: float
    top_k: int
    top_p: float

    @classmethod
    def of(
        cls, logits: Tensor, temperature: FloatSetting, top_k: IntSetting, top_p: FloatSetting
    ) -> "Filters":
        temperatures, one_temperature = setting(temperature, check_temperature, 1.0, logits)
        top_ks, one_top_k = setting(top_k, check_top_k, 0, logits)
        top_ps, one_top_p = setting(top_p, check_top_p, 1.0, logits)
        return cls(temperatures, top_ks, top_ps, one_temperature, one_top_k, one_top_p)

    def checked(self, logits: Tensor, requests: int) -> "Filters":
        check_settings(
            logits, requests, temperature=self.temperatures, top_k=self.top_ks, top_p=self.top_ps
        )
        return self._replace(
            temperature=check_temperature(self.temperature),
            top_k=check_top_k(self.top_k),
            top_p=check_top_p(self.top_p),
        )

    def dense(self) -> "Filters":
        """Converts the tensors for the kernels. Keep the result until they are launched."""
        return self._replace(
            temperatures=dense_floats(self.temperatures), top_ps=dense_floats(self.top_ps)
        )

    def native(self, uniforms: Tensor | None, draft_rows: Tensor | None = None) -> Any:
        return bindings.extension.Sampling(
            bindings.values(uniforms),
            bindings.values(draft_rows),
            bindings.address(self.temperatures),
            self.temperature,
            bindings.ids(self.top_ks),
            self.top_k,
            bindings.address(self.top_ps),
            self.top_p,
        )

    def probabilities(self, logits: Tensor, owners: Tensor, coldest: float = 0.0) -> Tensor:
        """Returns the filtered distribution, float64 ``[rows, V]``.

        ``owners`` has each row's request.
        """
        logits, vocab_size = logits.double(), logits.shape[1]
        top, best = logits.max(1, keepdim=True)
        temperature = column(self.temperatures, self.temperature, owners)
        weights = ((logits - top) / temperature).exp().where(logits > -torch.inf, 0.0)
        if self.top_ks is not None or self.top_ps is not None or self.top_k or self.top_p < 1:
            top_k = column(self.top_ks, self.top_k, owners).long()
            top_p = column(self.top_ps, self.top_p, owners)
            ranked, order = logits.sort(1, descending=True)
            kept = top_k.where(top_k > 0, vocab_size).clamp(max=vocab_size)
            weights = weights.where(logits >= ranked.gather(1, kept - 1), 0.0)
            running = weights.gather(1, order).cumsum(1)
            last = (
                (running < top_p * running[:, -1:]).sum(1, keepdim=True).clamp(max=vocab_size - 1)
            )
            weights = weights.where((logits >= ranked.gather(1, last)) | ~(top_p < 1), 0.0)
        one_hot = torch.zeros_like(weights).scatter_(1, best, 1.0)
        sampled = (temperature > 0) & (temperature.float() >= coldest) & top.isfinite()
        return torch.where(sampled, weights / weights.sum(1, keepdim=True), one_hot)


def typical(weights: Tensor, alpha: Tensor | float, threshold: Tensor | float) -> Tensor:
    """Zeroes the probabilities below ``min(threshold, alpha * exp(-entropy))``, but not the top."""
    entropy = torch.special.entr(weights).sum(1, keepdim=True)
    least = (alpha * (-entropy).exp()).clamp(max=threshold)
    return weights.where(~(weights < least.minimum(weights.amax(1, keepdim=True))), 0.0)


def column(each: Tensor | None, number: float, owners: Tensor) -> Tensor:
    """Returns a setting as float64 ``[rows, 1]``."""
    if each is None:
        return owners.new_full((len(owners), 1), number, dtype=torch.float64)
    return each[owners, None].double()
