"""Serves a batch whose logits processor may need all of its rows at once.

Such rows could keep only the drafts that all of them accept, so transformers' own loop runs them.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from mtp_ops.engine.arguments import SamplingArguments
from mtp_ops.ops.sampling.add_gumbel_noise import Noise, add_gumbel_noise, first_counter


class _SeededPick:
    """Leaves only the token that the engine would sample, and keeps the scores that it gets."""

    def __init__(self, seed: object, paddings: Tensor, keeps_scores: bool) -> None:
        replies = SamplingArguments(do_sample=True, seed=seed).checked(len(paddings))
        counters = paddings.new_tensor([first_counter(*own.seed) for [own] in replies if own])
        self._noise = Noise(counters, torch.ones_like(counters, dtype=torch.float32))
        self._paddings, self._keeps_scores, self.scores = paddings, keeps_scores, list[Tensor]()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._keeps_scores:
            self.scores.append(scores)
        noisy = add_gumbel_noise(scores, self._noise.after(input_ids.shape[1] - self._paddings))
        return torch.full_like(scores, -torch.inf).scatter_(1, noisy.argmax(1, keepdim=True), 0.0)


def generate(
    model: Any,
    input_ids: Tensor,
    paddings: list[int],
    processors: list[Any],
    criteria: list[Any],
    config: Any,
    seed: object,
    **inputs: Any,
) -> Any:
    """Takes what a ``custom_generate`` is given, and the length of each row's padding."""
    pick, has_scores = None, bool(config.return_dict_in_generate and config.output_scores)
    if config.do_sample:
        pick = _SeededPick(seed, torch.tensor(paddings, device=input_ids.device), has_scores)
        processors = [*processors, pick]
    result = model._sample(
        input_ids, LogitsProcessorList(processors), StoppingCriteriaList(criteria), config, **inputs
    )
    if pick is not None and has_scores:
        result.scores = tuple(pick.scores[: len(result.scores)])
    return result
