"""Runs the frozen model over a text, for the states that a drafter reads and imitates."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.runtime.memory import available_bytes
from mtp_ops.training.replies import Text

_MEMORY_SHARE = 0.25


class Lesson(NamedTuple):
    """Has a row ``[1, T, ...]`` for each token. A state's logits are for the token after it."""

    tokens: Tensor
    prompt_length: int
    final: Tensor  # after the model's norm
    aux: tuple[Tensor, ...]


class Teacher:
    """It keeps lessons on the host while there is room. Each text runs alone, so none differs."""

    def __init__(self, model: Any, aux_layers: tuple[int, ...], texts: list[Text]) -> None:
        self._model, self._aux_layers, self._texts = model, aux_layers, texts
        self._kept: dict[int, list[Tensor]] = {}
        self._room = available_bytes(torch.device("cpu")) * _MEMORY_SHARE

    def lesson(self, index: int) -> Lesson:
        text, device = self._texts[index], self._model.device
        tokens = torch.tensor([text.tokens], device=device)
        if (states := self._kept.get(index)) is None:
            states = self._states(tokens)
            if (size := sum(each.nbytes for each in states)) <= self._room:
                self._kept[index], self._room = [each.cpu() for each in states], self._room - size
        final, *aux = (each.to(device, torch.float32) for each in states)
        return Lesson(tokens, text.prompt_length, final, tuple(aux))

    @torch.no_grad()
    def _states(self, tokens: Tensor) -> list[Tensor]:
        """Hooks take the aux states, since transformers' list has the last layer's only normed."""
        trunk, outputs = self._model.get_decoder(), []
        with contextlib.ExitStack() as stack:
            for layer in (trunk.layers[index - 1] for index in self._aux_layers):
                stack.enter_context(
                    layer.register_forward_hook(lambda *call: outputs.append(call[2]))
                )
            final = trunk(tokens, use_cache=False).last_hidden_state
        # A layer that shares its indexer's picks returns those too.
        return [final, *(each[0] if isinstance(each, tuple) else each for each in outputs)]
