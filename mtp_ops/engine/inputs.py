"""Turns the sequences of a plan into tensors on the device."""

import bisect
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtp_ops.engine.penalty_tables import PenaltyTables
from mtp_ops.engine.plan import Chunk, Sequence
from mtp_ops.engine.request import GREEDY, Penalties
from mtp_ops.layers.attention_metadata import BLOCK_SIZE, NULL_BLOCK
from mtp_ops.layers.packed_prompts import PackedPrompts
from mtp_ops.ops.recurrent.gated_delta_prefill import PromptTables
from mtp_ops.ops.sampling.add_gumbel_noise import first_counter
from mtp_ops.ops.tree.tree_arguments import mask_words
from mtp_ops.runtime import torch_compat
from mtp_ops.runtime.memory import pinned, to_device
from mtp_ops.spec_decode.penalties import PenaltyTensors
from mtp_ops.spec_decode.samplers import Logprobs, Needs, Sampler, SamplingTensors, Settings


class BatchInputs(NamedTuple):
    """Has a row for each sequence of a step, and then padding rows."""

    slots: Tensor  # [B]; -1 pads.
    block_table: Tensor  # [B, W]
    settings: Settings
    # The step writes [B, K + 4]: how many tokens were accepted, how many of those came from finite
    # keys and values, whether a draft that was not checked foresaw the last, and the tokens.
    report: Tensor
    logprobs: Logprobs | None  # The step writes these too.


class StartInputs(NamedTuple):
    """Describes the rows of a batch whose prefill has just ended."""

    positions: Tensor  # [B, 1], of the last prefilled token
    known_tokens: Tensor  # [B]: the next token of a request that resumes, or else -1
    deltas: Tensor  # [B], for relaxed acceptance
    rotary_offsets: Tensor  # [B]


class ImageInputs(NamedTuple):
    rows: Tensor  # These tokens of a prefill take the embeddings below.
    embeds: Tensor
    rotary_positions: Tensor  # [axes, 1, N]


class PrefillInputs(NamedTuple):
    """Has the tokens of all chunks one after another, and then padding, as ``[1, N]``."""

    tokens: Tensor
    next_tokens: Tensor
    positions: Tensor
    entries: list[Tensor]  # Number j has the entry j places before each token's own.
    last_rows: Tensor  # The places of the tokens that end a prefill, padded with 0.
    finite: Tensor  # The prefill writes [N]: whether each token's keys and values were finite.
    images: ImageInputs | None


class InputBuilder:
    """With ``persistent``, each shape has its own tensors for good, which graphs can then read."""

    def __init__(self, tables: PenaltyTables, depth: int, *, persistent: bool) -> None:
        self._tables, self._depth, self._persistent = tables, depth, persistent
        self._device = tables.marks.device
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._contents: dict[tuple[object, ...], bytes] = {}

    def batch(
        self, sequences: list[Sequence], rows: int, width: int, nodes: int, needs: Needs
    ) -> BatchInputs:
        table = np.full((rows, width), NULL_BLOCK, np.int32)
        for row, sequence in zip(table, sequences, strict=False):
            row[: len(sequence.blocks)] = sequence.blocks
        block_table = self._upload("block_table", table)
        torch_compat.mark_dynamic(block_table, 1)
        masks_shape = rows, nodes, mask_words(self._tables.marks.shape[1])
        settings = Settings(
            self._sampling(sequences, rows) if needs.samples else None,
            self._penalties(sequences, rows) if needs.penalties else None,
            self._buffer("masks", masks_shape, torch.int32) if needs.masks else None,
        )
        return BatchInputs(
            self._upload("slots", _padded([s.slot for s in sequences], rows, -1, np.int64)),
            block_table,
            settings,
            self._buffer("report", (rows, self._depth + 4), torch.int64),
            self._logprobs(rows, needs.top_logprobs) if needs.top_logprobs else None,
        )

    def start(self, sequences: list[Sequence], rows: int, sampler: Sampler) -> StartInputs:
        positions = [s.prefill_length - 1 for s in sequences]
        known = [s.request.tokens[-1] if s.resumes else -1 for s in sequences]
        deltas = [sampler.delta_after(s.request.tokens) for s in sequences]
        offsets = [s.request.images.offset if s.request.images else 0 for s in sequences]
        return StartInputs(
            self._upload("last_positions", _padded(positions, rows, -1, np.int64)[:, None]),
            self._upload("known_tokens", _padded(known, rows, -1, np.int64)),
            self._upload("deltas", _padded(deltas, rows, 0, np.float32)),
            self._upload("rotary_offsets", _padded(offsets, rows, 0, np.int64)),
        )

    def prefill(
        self, chunks: list[Chunk], size: int, shifts: int, max_rows: int, table_rows: int
    ) -> tuple[PrefillInputs, PackedPrompts]:
        """``shifts`` is the number of ``entries`` wanted. No ``table_rows`` means no tables."""
        columns = np.zeros((3 + shifts, 1, size), np.int64)
        columns[3:] = NULL_BLOCK * BLOCK_SIZE
        query_bounds = [0, *itertools.accumulate(end - start for _, start, end, _ in chunks)]
        key_bounds = [0, *itertools.accumulate(chunk.end for chunk in chunks)]
        key_entries = []
        for (sequence, start, end, _), first in zip(chunks, query_bounds, strict=False):
            tokens, next_tokens, positions, *entries = columns[:, 0, first : first + end - start]
            text = np.array(sequence.request.tokens[start : end + 1])
            tokens[:], next_tokens[: len(text) - 1] = text[: end - start], text[1:]
            positions[:] = np.arange(start, end)
            blocks = np.array(sequence.blocks)[:, None]
            key_entries.append(own := (blocks * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:end])
            for shift, column in enumerate(entries):
                # Shared blocks hold their entries already, and other requests are reading them.
                kept = positions - shift >= sequence.shared_tokens
                column[kept] = own[positions[kept] - shift]

        ends = [end - 1 for c, end in zip(chunks, query_bounds[1:], strict=True) if c.is_last]
        uploaded = [self._upload(("prefill", i), column) for i, column in enumerate(columns)]
        inputs = PrefillInputs(
            uploaded[0],
            uploaded[1],
            uploaded[2],
            uploaded[3:],
            self._upload("last_rows", _padded(ends, min(size, max_rows), 0, np.int64)),
            self._buffer("finite", (size,), torch.bool),
            self._images(chunks, query_bounds, columns[2]),
        )
        bounds, seen = (
            to_device(each, self._device)
            for each in (
                np.array([query_bounds, key_bounds], np.int32),
                np.concatenate(key_entries),
            )
        )
        slots = [chunk.sequence.slot for chunk in chunks]
        tables = None
        if table_rows:
            tables = PromptTables.of(query_bounds, slots, table_rows, self._upload_table)
        images = [
            slice(first + run.start - start, first + run.stop - start)
            for (sequence, start, end, _), first in zip(chunks, query_bounds, strict=False)
            for run in sequence.request.two_way_images
            if start <= run.start < end
        ]
        return inputs, PackedPrompts(query_bounds, key_bounds, bounds, seen, slots, tables, images)

    def _upload_table(self, name: str, values: list[int]) -> Tensor:
        return self._upload(("prefill", name), np.array(values, np.int64))

    def _images(
        self, chunks: list[Chunk], firsts: list[int], places: np.ndarray
    ) -> ImageInputs | None:
        """``firsts`` are the chunks' rows, and ``places`` ``[1, N]`` the places in their texts."""
        rows, embeds, positions = [], [], None
        for (sequence, start, end, _), first in zip(chunks, firsts, strict=False):
            if (images := sequence.request.images) is None:
                continue
            if positions is None:
                positions = np.repeat(places[None], len(images.positions[0]), 0)
            own = positions[:, 0, first : first + end - start].T
            own += images.offset  # This is right for the new tokens of a request that resumes.
            if in_prompt := images.positions[start:end]:
                own[: len(in_prompt)] = in_prompt
            part = slice(*(bisect.bisect_left(images.places, place) for place in (start, end)))
            rows += [first + place - start for place in images.places[part]]
            embeds.append(images.embeds[part])
        if positions is None:
            return None
        uploaded_rows = self._upload("image_rows", np.array(rows, np.int64))
        return ImageInputs(uploaded_rows, torch.cat(embeds), self._upload("rotary", positions))

    def _sampling(self, sequences: list[Sequence], rows: int) -> SamplingTensors:
        params = [s.request.sampling or GREEDY for s in sequences]
        params += [GREEDY] * (rows - len(sequences))
        seeds, temperatures, top_ks, top_ps, min_ps = zip(
            *((first_counter(*p.seed), p.temperature, p.top_k, p.top_p, p.min_p) for p in params),
            strict=True,
        )
        return SamplingTensors(
            self._upload("seeds", np.array(seeds, np.int64)),
            self._upload("temperatures", np.array(temperatures, np.float32)),
            self._upload("top_ks", np.array(top_ks, np.int64)),
            self._upload("top_ps", np.array(top_ps, np.float32)),
            self._upload("min_ps", np.array(min_ps, np.float32)),
        )

    def _penalties(self, sequences: list[Sequence], rows: int) -> PenaltyTensors:
        slots, lengths = np.full(rows, -1, np.int64), np.zeros((rows, 2), np.int64)
        factors = np.tile(np.array(_factors(Penalties()), np.float32), (rows, 1))
        for row, sequence in enumerate(sequences):
            if (penalties := sequence.request.penalties) is not None:
                length = sequence.request.prompt_length
                slots[row], factors[row] = sequence.slot, _factors(penalties)
                lengths[row] = length, length + penalties.min_new_tokens
        return PenaltyTensors(
            self._tables.marks,
            self._tables.biases,
            self._upload("penalty_rows", slots),
            self._upload("penalty_factors", factors),
            self._upload("penalty_lengths", lengths),
        )

    def _logprobs(self, rows: int, k: int) -> Logprobs:
        return Logprobs(
            self._buffer("logprobs", (rows, self._depth + 1, 1 + k), torch.float32),
            self._buffer("top_ids", (rows, self._depth + 1, k), torch.int64),
        )

    def _buffer(self, name: object, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = self._buffers.get((name, shape))
        if buffer is None:
            buffer = torch.zeros(shape, dtype=dtype, device=self._device)
            if self._persistent:
                self._buffers[name, shape] = buffer
        return buffer

    def _upload(self, name: object, values: np.ndarray) -> Tensor:
        """Copies nothing if the tensor holds those values already, as it does in most steps."""
        key, contents = (name, values.shape), values.tobytes()
        if self._contents.get(key) == contents:
            return self._buffers[key]
        self._contents.pop(key, None)
        source = pinned(values, self._device)
        buffer = self._buffer(*key, source.dtype).copy_(source, non_blocking=True)
        if self._persistent:
            self._contents[key] = contents
        return buffer


def _factors(penalties: Penalties) -> tuple[float, float, float]:
    return penalties.repetition, penalties.frequency, penalties.presence


def _padded(values: list[Any], size: int, filler: int, dtype: type) -> np.ndarray:
    return np.array(values + [filler] * (size - len(values)), dtype)
