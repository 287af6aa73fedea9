"""Greedy generation by transformers' own loop, as something to compare the decoder with."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, GenerationConfig, LogitsProcessorList, PreTrainedModel

_PAD_ID = 0  # The mask hides it, so any id serves.


def make_plainly_greedy(model: PreTrainedModel) -> list[int]:
    """Drops the model's penalties, searches and stop rules, and returns the stop ids it had."""
    stop_ids = model.generation_config.eos_token_id
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=_PAD_ID)
    return [stop_ids] if isinstance(stop_ids, int) else list(stop_ids or ())


@torch.no_grad()
def logit_gap(model: PreTrainedModel, text: list[int], first: int, second: int) -> float:
    """Returns how far apart the logits of two tokens lie after the text, in one forward pass."""
    ids = torch.tensor([text], device=model.device)
    logits = model(ids, logits_to_keep=1, use_cache=False).logits[0, -1].float()
    return (logits[first] - logits[second]).abs().item()


class _PrefillNotice:
    """transformers inspects a processor at every token, which for a function would slow it down."""

    def __init__(self, prompt_length: int, notify: Callable[[], object]) -> None:
        self._prompt_length, self._notify = prompt_length, notify

    def __call__(self, text: Tensor, scores: Tensor) -> Tensor:
        if text.shape[1] == self._prompt_length:
            self._notify()
        return scores


class Baseline:
    """With a ``cache_length``, it has a static cache of so many tokens and compiles its steps.

    ``compiling`` has the arguments of transformers' ``CompileConfig``.
    """

    def __init__(
        self, model: PreTrainedModel, cache_length: int | None = None, **compiling: Any
    ) -> None:
        self._model, self._cache_length = model, cache_length
        self._caches: dict[int, Any] = {}  # by the batch size
        self._settings: dict[str, Any] = {}
        if cache_length is not None:
            config = CompileConfig(**compiling)
            config._compile_all_devices = True  # Otherwise it would not compile on a CPU.
            self._settings = {"cache_implementation": "static", "compile_config": config}

    def generate(
        self, prompts: Sequence[list[int]], new_tokens: int, on_prefilled: Callable[[], object]
    ) -> list[list[int]]:
        """Runs the prompts as one batch, padded on the left."""
        model, width = self._model, max(map(len, prompts))
        ids = [[_PAD_ID] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

        model._prepare_static_cache = self._kept_cache
        try:
            sequences = model.generate(
                torch.tensor(ids, device=model.device),
                attention_mask=torch.tensor(mask, device=model.device),
                max_new_tokens=new_tokens,
                logits_processor=LogitsProcessorList([_PrefillNotice(width, on_prefilled)]),
                **self._settings,
            )
        finally:
            del model._prepare_static_cache
        if self._settings and new_tokens > 1 and not hasattr(model, "_compiled_call"):
            raise RuntimeError("transformers does not compile this model's steps")
        return sequences[:, width:].tolist()

    def _kept_cache(self, *, batch_size: int, **arguments: Any) -> Any:
        """A new cache may lie at new addresses, and its CUDA graph would be captured anew."""
        if batch_size in self._caches:
            self._caches[batch_size].reset()
        else:
            arguments |= {"batch_size": batch_size, "max_cache_len": self._cache_length}
            make = type(self._model)._prepare_static_cache
            self._caches[batch_size] = make(self._model, **arguments)
        return self._caches[batch_size]
