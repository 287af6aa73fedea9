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
from mtp_ops.decoding.model import Target
from mtp_ops.decoding.placement import Grid, Pack, Piece
from mtp_ops.decoding.rows import Prompts, Rows, Verdict, commit


class Passes:
    def __init__(self, target: Target, drafter: Drafter) -> None:
        self.target, self.drafter = target, drafter
        shapes = [layer.entry_shapes for layer in target.layers]
        self.cache = KVCache(shapes, target.dtype, target.device)
        self.is_stop = torch.zeros(target.vocabulary, dtype=torch.bool, device=target.device)

    def step(self, run: Runner, rows: Rows, accept: Acceptor, reach: int) -> None:
        """No position may get to ``reach``. Nothing here waits for the device."""
        hidden, rotary, positions = run(_embed, self.target, rows)
        grid = Grid(rows.starts, positions, positions.new_empty(reach, 0))
        hidden = self._layers(run, hidden, rotary, grid)
        verdict = Verdict(*run.verifying(_verify, self.target, accept, hidden, rows))
        drafts = self.drafter.after_step(run, rows, verdict, grid)
        run(commit, rows, verdict.accepted, verdict.counts, drafts, self.is_stop)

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
        hidden = self._layers(EAGER, hidden, target.rotary(hidden, pack.positions), pack)
        hidden = target.norm(hidden)
        logits = target.head(hidden[0, prompts.seq_lens.cumsum(0) - 1])
        verdict = Verdict(hidden, *accept(logits, rows, prompts))
        reach = rows.starts.new_empty(max(p.end for p in pack.pieces) + self.drafter.depth, 0)
        drafts = self.drafter.after_prompts(rows, verdict, prompts, pack, reach)

        done = slice(len(pack.pieces) - goes_on)
        rows.lengths.add_(prompts.seq_lens - 1)
        drafts = [column[done] for column in drafts]
        commit(rows.part(done), verdict.accepted[done], verdict.counts[done], drafts, self.is_stop)

    def _layers(self, run: Runner, hidden: Tensor, rotary: Any, placement: Grid | Pack) -> Tensor:
        for index, layer in enumerate(self.target.layers):
            hidden = run.layer(layer, hidden, rotary, self.cache.layer(index, placement))
        return hidden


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
    yield pieces


def _embed(target: Target, rows: Rows) -> tuple[Tensor, Any, Tensor]:
    positions = rows.lengths[:, None] + torch.arange(rows.tokens.shape[1], device=target.device)
    hidden = target.embed(rows.tokens)
    return hidden, target.rotary(hidden, positions), positions.where(rows.budgets[:, None] > 0, -1)


def _verify(target: Target, accept: Acceptor, hidden: Tensor, rows: Rows) -> tuple[Tensor, ...]:
    hidden = target.norm(hidden)
    return hidden, *accept(target.head(hidden).flatten(0, 1), rows, None)
