"""Runs a drafter over a whole text as decoding would, and compares its rows with the model's.

It runs through the records that the engine uses, with only the cache replaced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_ops.spec_decode.models import BlockDraftModule, DraftModule
from mtp_ops.spec_decode.proposers.module_calls import project
from mtp_ops.training.teacher import Lesson

MTP_DEPTH = 3
_TEACHER_TEMPERATURE = 0.7  # Only the likeliest token counts when drafts are verified.
_STATE_LOSS_WEIGHT = 2.0
# A draft counts only if all before it pass, so each weighs so many times the one before.
_MTP_DECAY, _BLOCK_DECAY = 0.5, 0.7
_BLOCK_ROWS_PER_TOKEN = 3


class Guesses(NamedTuple):
    """Has a row for each draft of a text."""

    states: Tensor  # [R, H], after the drafter's norm
    places: Tensor  # [R]: the model's state at this position gives the right logits.
    depths: Tensor  # [R], from 0
    decay: float
    bias: Tensor | None = None  # [R, scored ids], to add to the logits


class Loss(NamedTuple):
    total: Tensor  # It grows with the reply's length, so that all tokens weigh alike.
    right: Tensor  # This is the share of first drafts that are the model's own choice.


class _TextCache:
    """Stands in for a layer's cache. It keeps all that it gets, and ``mask`` picks from that."""

    mask: Tensor

    def __init__(self, *stored: tuple[Tensor, Tensor]) -> None:
        self._stored = list(stored)

    def store(self, keys: Tensor, values: Tensor) -> None:
        self._stored.append((keys, values))

    def attend(self, query: Tensor, scale: float) -> Tensor:
        keys, values = (torch.cat(each, 1) for each in zip(*self._stored, strict=True))
        query, keys, values = (x.transpose(1, 2).to(values.dtype) for x in (query, keys, values))
        return F.scaled_dot_product_attention(
            query, keys, values, self.mask, scale=scale, enable_gqa=True
        ).transpose(1, 2)


def _run(
    module: Any, caches: Sequence[_TextCache], hidden: Tensor, rotary: Any, mask: Tensor
) -> Tensor:
    for layer, cache in zip(module.layers, caches, strict=True):
        cache.mask = mask
        hidden = layer(hidden, rotary, cache)
    return hidden


def mtp_guesses(module: DraftModule, lesson: Lesson) -> Guesses:
    """A chain starts at each reply token, and sees the text up to there and its own drafts."""
    tokens, first = lesson.tokens, lesson.prompt_length - 1
    length = tokens.shape[1] - 1
    every = torch.arange(length, device=tokens.device)
    caches = [_TextCache() for _ in module.layers]
    states, starts, seen, rows = lesson.final[:, :-1], every, [], []
    for depth in range(min(MTP_DEPTH, length - first)):
        seen.append(starts)
        mask = torch.cat([starts[:, None] >= every, *(starts[:, None] == s for s in seen[1:])], 1)
        positions = starts + depth
        inputs = project(module, tokens[:, positions + 1], states, positions[None])
        states, _ = module.read(_run(module, caches, *inputs, mask))
        in_reply = starts >= first
        rows.append((states[0, in_reply], positions[in_reply] + 1))
        states, starts = states[:, in_reply][:, :-1], starts[in_reply][:-1]
    depths = [torch.full_like(places, depth) for depth, (_, places) in enumerate(rows)]
    guessed, places = map(torch.cat, zip(*rows, strict=True))
    return Guesses(guessed, places, torch.cat(depths), _MTP_DECAY)


def block_guesses(
    module: BlockDraftModule, lesson: Lesson, anchors: Tensor, ids: Tensor
) -> Guesses:
    """Each block sees itself, and the context before its anchor. ``ids`` are the scored ones."""
    tokens, size = lesson.tokens, module.block_size
    every = torch.arange(tokens.shape[1], device=tokens.device)
    context = module.merge(list(lesson.aux))
    pairs = module.keys_and_values(context, module.rotary(context, every[None]))
    inputs, positions = module.blocks(tokens[:, anchors], anchors[None])
    owners = anchors.repeat_interleave(size)
    mask = torch.cat([every < owners[:, None], owners == owners[:, None]], 1)
    embeds = module.embed(inputs)
    hidden = _run(module, [*map(_TextCache, pairs)], embeds, module.rotary(embeds, positions), mask)

    places = positions[0] - int(not module.is_shifted)
    is_draft = (places >= owners) & (places < len(every))
    places, bias = places[is_draft], None
    markov: Any = module.markov_head
    if markov is not None:
        bias = F.linear(markov.markov_w1(tokens[0, places]), markov.markov_w2.weight[ids])
    depths = places - owners[is_draft]
    return Guesses(module.norm(hidden[0, is_draft]), places, depths, _BLOCK_DECAY, bias)


def draw_anchors(module: BlockDraftModule, lesson: Lesson, generator: torch.Generator) -> Tensor:
    """Returns distinct positions in the reply."""
    length = lesson.tokens.shape[1] - lesson.prompt_length
    count = max(length * _BLOCK_ROWS_PER_TOKEN // module.block_size, 1)
    drawn = torch.randperm(length, generator=generator)[:count]
    return lesson.prompt_length + drawn.to(lesson.tokens.device)


def loss_of(guesses: Guesses, lesson: Lesson, head: Tensor) -> Loss:
    """``head`` has the rows of the scored ids. Imitating the state keeps the other ids in check."""
    states, places, depths, decay, bias = guesses
    truth, places = lesson.final[0, lesson.prompt_length :], places - lesson.prompt_length
    wanted = F.linear(truth / _TEACHER_TEMPERATURE, head).float().softmax(1)
    logits = F.linear(states, head).float()
    logits = logits if bias is None else logits + bias
    distances = (states - truth[places]).square().mean(1) / truth.square().mean()
    losses = F.cross_entropy(logits, wanted[places], reduction="none")
    weights = decay**depths
    total = (weights * (losses + _STATE_LOSS_WEIGHT * distances)).sum() / weights.sum()
    is_first = depths == 0
    right = logits[is_first].argmax(1) == wanted.argmax(1)[places[is_first]]
    return Loss(total * len(truth), right.float().mean())
