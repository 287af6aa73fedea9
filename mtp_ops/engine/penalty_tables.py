"""Keeps, for each running request with penalties, a mark and a bias for every token id."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F

from mtp_ops.engine.plan import Sequence
from mtp_ops.engine.request import Penalties
from mtp_ops.runtime.memory import to_device
from mtp_ops.spec_decode.penalties import IN_PROMPT, IN_REPLY, NOT_EARLY, NOT_FIRST


class PenaltyTables:
    """They have the layout of ``PenaltyTensors``, and grow with the slots that need them."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary, self._device, self.slots = vocabulary, device, 0
        self.marks = torch.zeros(0, vocabulary, dtype=torch.int32, device=device)
        self.biases = self.marks.float()

    def grow(self, slots: int) -> None:
        """Graphs that read the old tables must not run again."""
        padding = 0, 0, 0, slots + 1 - len(self.marks)
        self.marks, self.biases = F.pad(self.marks, padding), F.pad(self.biases, padding)
        self.slots = slots

    def start(self, sequences: Iterable[Sequence]) -> None:
        """Fills the rows of sequences whose prefill has ended, from the tokens that it has read."""
        rows, marks, biases = [], [], []
        for sequence in sequences:
            if (penalties := sequence.request.penalties) is not None:
                rows.append(sequence.slot)
                marks.append(self._placed(sequence.slot, *_marks(sequence, penalties)))
                ids, values = np.array(penalties.bias, np.float64).reshape(-1, 2).T
                biases.append(self._placed(sequence.slot, ids, values.astype(np.float32)))
        if not rows:
            return
        cleared = self._uploaded(np.array(rows))
        for table, entries in ((self.marks, marks), (self.biases, biases)):
            places, values = map(np.concatenate, zip(*entries, strict=True))
            table.index_fill_(0, cleared, 0)
            table.view(-1).index_add_(0, self._uploaded(places), self._uploaded(values))

    def _placed(self, row: int, ids: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """As in transformers, an id that the head lacks has no effect."""
        exists = (ids >= 0) & (ids < self._vocabulary)
        return row * self._vocabulary + ids[exists].astype(np.int64), values[exists]

    def _uploaded(self, values: np.ndarray) -> torch.Tensor:
        return to_device(values, self._device)


def _marks(sequence: Sequence, penalties: Penalties) -> tuple[np.ndarray, np.ndarray]:
    """Returns ids, and what to add to their marks."""
    tokens, length = sequence.request.tokens, sequence.request.prompt_length
    ids = {
        IN_PROMPT: [*{*tokens[:length], *penalties.padding_ids}],
        NOT_EARLY: [*{*penalties.early_ids}],
        NOT_FIRST: [*{*penalties.first_ids}],
        IN_REPLY: tokens[length : sequence.prefill_length],
    }
    amounts = np.repeat(np.array([*ids], np.int32), [len(each) for each in ids.values()])
    return np.concatenate([np.array(each, np.int64) for each in ids.values()]), amounts
