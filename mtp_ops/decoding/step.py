"""The two kinds of pass over the model: a pack of prompts, and a step of every request.

Both run the target, accept, draft and commit. A drafter and an acceptor supply the middle two.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mtp_ops.decoding.acceptors import Acceptor
from mtp_ops.decoding.compiling import EAGER, Runner
from mtp_ops.decoding.drafters import Drafter
from mtp_ops.decoding.kv_cache import KVCache
from mtp_ops.decoding.model import Scores, Target
from mtp_ops.decoding.placement import Grid, Pack, Piece
from mtp_ops.decoding.rows import Prompts, Rows, Verdict, commit
from mtp_ops.ops.attention.cached_attention import TreeMask
from mtp_ops.ops.tree.tree_mask import tree_mask


class Passes:
    def __init__(self, target: Target, drafter: Drafter, has_trees: bool) -> None:
        self.target, self.drafter, self._has_trees = target, drafter, has_trees
        shapes = [layer.entry_shapes for layer in target.layers]
        self.cache = KVCache(shapes, target.dtype, target.device)
        self.is_stop = torch.zeros(target.vocabulary, dtype=torch.bool, device=target.device)

    def step(self, run: Runner, rows: Rows, accept: Acceptor, reach: int) -> None:
        """No position may get to ``reach``. Nothing here waits for the device."""
        tree = roots = None
        if self._has_trees:
            hidden, rotary, positions, finite, mask, roots = run(_embed_trees, self.target, rows)
            tree = TreeMask(mask, rows.lengths)
        else:
            hidden, rotary, positions, finite = run(_embed, self.target, rows)
        grid = Grid(rows.starts, positions, positions.new_empty(reach, 0), tree, finite)
        hidden, taps = self._layers(run, hidden, rotary, grid)
        hidden, finite, *judged = run.verifying(_verify, self.target, accept, hidden, finite, rows)
        verdict = Verdict(hidden, taps, *judged)
        if roots is not None and verdict.nodes is not None:
            self.cache.keep_paths(roots, verdict.nodes)
        drafts = self.drafter.after_step(run, rows, verdict, grid)
        run(commit, rows, verdict.accepted, verdict.counts, finite, drafts, self.is_stop)

    def count_packs(self, texts: list[list[int]], chunk: int) -> int:
        return sum(1 for _ in _packs([len(text) for text in texts], chunk, self.drafter.window))

    def prefill(self, rows: Rows, texts: list[list[int]], accept: Acceptor, chunk: int) -> None:
        """Not compiled, since its shapes are new with every prompt."""
        device = self.target.device
        for pieces in _packs([len(text) for text in texts], chunk, self.drafter.window):
            last = pieces[-1]
            own_rows = rows.part(slice(pieces[0].request, last.request + 1))
            own_rows.lengths.copy_(torch.tensor([p.first for p in pieces], device="cpu"))
            prompts = Prompts.of(pieces, texts, device)
            pack = Pack.of(pieces, self.cache.capacity, device)
            goes_on = last.end < len(texts[last.request])
            self.prefill_pack(own_rows, prompts, pack, accept, goes_on=goes_on)

    def prefill_pack(
        self, rows: Rows, prompts: Prompts, pack: Pack, accept: Acceptor, goes_on: bool = False
    ) -> None:
        """The last prompt may go on in the next pack, or be followed by padding in this one.
        Nothing here waits for the device.
        """
        target = self.target
        hidden = target.embed(prompts.ids[None])
        rotary, finite = target.rotary(hidden, pack.positions), _all_finite(target, hidden)
        hidden, taps = self._layers(EAGER, hidden, rotary, pack._replace(finite=finite))
        hidden = target.norm(hidden)
        ends = prompts.seq_lens.cumsum(0) - 1
        faults = (~finite[0].flatten(1).all(1)).cumsum(0)[ends]
        rows.overflowed.bitwise_or_(faults.diff(prepend=faults.new_zeros(1)) > 0)
        scores = Scores(target.head, hidden[0, ends])
        verdict = Verdict(hidden, taps, *accept(scores, rows, prompts))
        reach = rows.starts.new_empty(max(p.end for p in pack.pieces) + self.drafter.overhang, 0)
        drafts = self.drafter.after_prompts(rows, verdict, prompts, pack, reach)

        done = slice(len(pack.pieces) - goes_on)
        rows.lengths.add_(prompts.seq_lens - 1)
        accepted, counts = verdict.accepted[done], verdict.counts[done]
        finite = torch.ones_like(accepted, dtype=torch.bool)  # the prompts were checked above
        commit(rows.part(done), accepted, counts, finite, drafts.part(done), self.is_stop)

    def _layers(
        self, run: Runner, hidden: Tensor, rotary: Any, placement: Grid | Pack
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The last layer's output, and the inputs of the layers that the drafter taps."""
        taps, inputs = self.drafter.taps, {0: hidden} if 0 in self.drafter.taps else {}
        for index, layer in enumerate(self.target.layers):
            hidden = run.layer(layer, hidden, rotary, self.cache.layer(index, placement))
            if index + 1 in taps:
                inputs[index + 1] = hidden
        return hidden, tuple(inputs[tap] for tap in taps)


def _packs(lengths: list[int], chunk: int, overlap: int) -> Iterator[list[Piece]]:
    """Fills packs of ``chunk`` tokens. A prompt that is cut goes on ``overlap`` tokens earlier."""
    chunk = max(chunk, 2 * overlap)
    pieces: list[Piece] = []
    room = chunk
    for request, length in enumerate(lengths):
        first = 0
        while length - first > room:
            if room > overlap:
                pieces.append(Piece(request, first, room))
                first += room - overlap
            yield pieces
            pieces, room = [], chunk
        pieces.append(Piece(request, first, length - first))
        room -= length - first
    if pieces:
        yield pieces


def _all_finite(target: Target, hidden: Tensor) -> Tensor:
    """A flag for each value that a layer caches of each token, for the layers to clear."""
    (heads, key_size), (_, value_size) = target.layers[0].entry_shapes
    return hidden.new_ones(*hidden.shape[:2], heads, max(key_size, value_size), dtype=torch.bool)


def _embed(target: Target, rows: Rows, depths: Tensor | None = None) -> tuple[Any, ...]:
    """The hidden states, the rotary embedding, the positions, and the flags of finite values."""
    positions = rows.lengths[:, None] + torch.arange(rows.tokens.shape[1], device=target.device)
    hidden = target.embed(rows.tokens)
    rotary = target.rotary(hidden, positions if depths is None else rows.lengths[:, None] + depths)
    return (
        hidden,
        rotary,
        positions.where(rows.budgets[:, None] > 0, -1),
        _all_finite(target, hidden),
    )


def _embed_trees(target: Target, rows: Rows) -> tuple[Any, ...]:
    """Also the mask, and each root's entry in the cache."""
    depths, mask = tree_mask(rows.parents)
    roots = (rows.starts + rows.lengths).where(rows.budgets > 0, -1)
    return *_embed(target, rows, depths), mask, roots


def _verify(
    target: Target, accept: Acceptor, hidden: Tensor, finite: Tensor, rows: Rows
) -> tuple[Tensor, ...]:
    """The final states, the flags along the accepted path, and the acceptor's results."""
    hidden = target.norm(hidden)
    accepted, counts, *nodes = accept(Scores(target.head, hidden), rows, None)
    finite = finite.flatten(2).all(2)
    if nodes:
        finite = finite.gather(1, nodes[0].clamp(min=0).long())
    return hidden, finite, accepted, counts, *nodes
