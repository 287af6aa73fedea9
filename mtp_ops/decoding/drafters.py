"""The ways to draft a chain."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtp_ops.decoding.compiling import EAGER, Runner
from mtp_ops.decoding.kv_cache import KVCache
from mtp_ops.decoding.model import DraftModule, Target
from mtp_ops.decoding.placement import Grid, Pack
from mtp_ops.decoding.rows import Drafts, Prompts, Rows, Verdict, take_rows
from mtp_ops.ops.drafting.draft_inputs import draft_inputs
from mtp_ops.ops.drafting.prepare_drafter_inputs import prepare_drafter_inputs
from mtp_ops.ops.drafting.update_history import update_history

Pools = tuple[Tensor, Tensor]


class Drafter:
    """Drafts nothing, which makes the loop plain decoding."""

    def __init__(self, target: Target, modules: Sequence[DraftModule] = (), depth: int = 0) -> None:
        self.target, self.modules, self.depth = target, modules, depth
        shapes = [layer.entry_shapes for module in modules for layer in module.layers]
        self.cache = KVCache(shapes, target.dtype, target.device)
        self.taps = modules[0].taps if modules else ()

    @property
    def window(self) -> int:
        """Tokens of history that it keeps. A prompt's chunks overlap by as many."""
        return 0

    @property
    def overhang(self) -> int:
        """Cache entries that drafting may use from the newest token on."""
        return self.depth + 1

    def widen_pools(self, slots: int) -> bool:
        """Whether it had to replace what it keeps for each slot."""
        return False

    def after_prompts(
        self, rows: Rows, verdict: Verdict, prompts: Prompts, pack: Pack, reach: Tensor
    ) -> Drafts:
        return Drafts([])

    def after_step(self, run: Runner, rows: Rows, verdict: Verdict, grid: Grid) -> Drafts:
        return Drafts([])

    def _forward(
        self, run: Runner, index: int, ids: Tensor, hidden: Tensor, placement: Grid | Pack
    ) -> tuple[Tensor, Tensor]:
        """One module's stem and layers. Also returns the positions, masked where an id is -1."""
        hidden, rotary, positions = run(
            _stem, self.modules[index], ids, hidden, placement.positions
        )
        placement = placement._replace(positions=positions)
        return self._layers(run, index, hidden, rotary, placement), positions

    def _layers(
        self, run: Runner, index: int, hidden: Tensor, rotary: Any, placement: Grid | Pack
    ) -> Tensor:
        layers = self.modules[index].layers
        for number, layer in enumerate(layers, index * len(layers)):
            hidden = run.layer(layer, hidden, rotary, self.cache.layer(number, placement))
        return hidden


class ReusedModule(Drafter):
    """One module and one cache for all drafts. Each step rewrites the guessed cache entries."""

    def after_prompts(
        self, rows: Rows, verdict: Verdict, prompts: Prompts, pack: Pack, reach: Tensor
    ) -> Drafts:
        # A prompt keeps all its rows, so neither its nodes nor its hidden rows say anything.
        inputs = draft_inputs(
            prompts.ids, prompts.seq_lens, rows.lengths, verdict.accepted, verdict.accepted,
            verdict.counts, num_contexts=len(rows.slots),
            next_chunk_tokens=prompts.next_chunk_tokens,
        )  # fmt: skip
        states = _kept_states(self.modules[0], verdict._replace(nodes=None))
        hidden, positions = self._forward(EAGER, 0, inputs.ids[None], states, pack)
        last = inputs.last_rows[:, None]
        return self._draft(EAGER, hidden[0, last], Grid(rows.starts, positions[0, last], reach))

    def after_step(self, run: Runner, rows: Rows, verdict: Verdict, grid: Grid) -> Drafts:
        states = verdict.hidden
        if verdict.taps or verdict.nodes is not None:
            states = run(_kept_states, self.modules[0], verdict)
        # Nothing reads the flags again, but with them a like layer shares the target's compilation.
        alike = self.modules[0].layers[0].entry_shapes == self.target.layers[0].entry_shapes
        finite = grid.finite if alike and grid.tree is None else None
        path = Grid(grid.starts, grid.positions[:, : self.depth + 1], grid.reach, finite=finite)
        hidden, positions = self._forward(run, 0, verdict.accepted, states, path)
        return self._draft(run, hidden, Grid(grid.starts, positions, grid.reach))

    def _draft(self, run: Runner, hidden: Tensor, grid: Grid) -> Drafts:
        """From the module's output at each row's last position."""
        drafts, positions = [], grid.positions
        while True:
            token, state, positions = run.drafting(_pick, self.modules[0], hidden, positions)
            drafts.append(token)
            if len(drafts) == self.depth:
                return Drafts(drafts)
            hidden, _ = self._forward(run, 0, token, state, grid._replace(positions=positions))


class ModulePerDraft(Drafter):
    """Vanilla MTP: draft j comes from module j, which has its own cache."""

    def __init__(self, target: Target, modules: Sequence[DraftModule], depth: int) -> None:
        super().__init__(target, modules, depth)
        self.pools = self._new_pools(0)

    @property
    def window(self) -> int:
        """The last module's newest K - 1 entries rest on guesses, and a step adds up to K + 1."""
        return 2 * self.depth

    def widen_pools(self, slots: int) -> bool:
        if too_few := len(self.pools[0]) < slots:
            self.pools = self._new_pools(slots)
        return too_few

    def after_prompts(
        self, rows: Rows, verdict: Verdict, prompts: Prompts, pack: Pack, reach: Tensor
    ) -> Drafts:
        step = (*self.pools, rows.slots, prompts.ids, verdict.hidden[0], prompts.seq_lens)
        update_history(*step, verdict.counts, num_contexts=len(rows.slots))
        ids, hidden, _, last = prepare_drafter_inputs(
            *step,
            verdict.accepted,
            verdict.counts,
            past_lens=rows.lengths,
            next_chunk_tokens=prompts.next_chunk_tokens,
            num_contexts=len(rows.slots),
        )
        drafts = []
        for index, module in enumerate(self.modules):
            output, positions = self._forward(EAGER, index, ids[None], hidden[None], pack)
            token, state, _ = _pick(module, output[0, last, None], positions[0, last, None])
            drafts.append(token)
            ids, hidden = ids.roll(-1), hidden.roll(-1, 0)
            ids[last], hidden[last] = token[:, 0], state[:, 0]
        return Drafts(drafts)

    def after_step(self, run: Runner, rows: Rows, verdict: Verdict, grid: Grid) -> Drafts:
        ids, hidden, positions = run(_slide_window, self.pools, rows, verdict)
        grid = Grid(grid.starts, positions, grid.reach)
        drafts: list[Tensor] = []
        for index, module in enumerate(self.modules):
            output, _ = self._forward(run, index, ids, hidden, grid)
            token, ids, hidden = run.drafting(_pick_and_shift, module, output, ids, hidden)
            drafts.append(token)
        return Drafts(drafts)

    def _new_pools(self, slots: int) -> Pools:
        # At least two slots, because a size of one would be compiled apart.
        tokens = torch.zeros(
            max(slots, 2), self.window, dtype=torch.int64, device=self.target.device
        )
        return tokens, tokens.new_zeros(*tokens.shape, self.target.width, dtype=self.target.dtype)


def last_rows(hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Both at each request's highest position."""
    if positions.shape[1] == 1:
        return hidden, positions
    positions, columns = positions.max(1, keepdim=True)
    return take_rows(hidden, columns), positions


def _kept_states(module: DraftModule, verdict: Verdict) -> Tensor:
    """What the module reads of the target, along the accepted path."""
    states = list(verdict.taps or [verdict.hidden])
    if verdict.nodes is not None:
        states = [take_rows(each, verdict.nodes.clamp(min=0)) for each in states]
    return states[0] if module.merge is None else module.merge(states)


def _stem(
    module: DraftModule, ids: Tensor, hidden: Tensor, positions: Tensor
) -> tuple[Tensor, Any, Tensor]:
    positions = positions.where(ids >= 0, -1)
    hidden = module.stem(module.embed(ids.clamp(min=0)), hidden)
    return hidden, module.rotary(hidden, positions.clamp(min=0)), positions


def _pick(module: DraftModule, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """At each row's last position: the draft, the state to draft on from, and its position."""
    hidden, positions = last_rows(hidden, positions)
    state, scores = module.read(hidden)
    return module.in_target_vocabulary(scores.best()), state, positions + (positions >= 0)


def _pick_and_shift(
    module: DraftModule, output: Tensor, ids: Tensor, hidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    state, scores = module.read(output[:, -1:])
    token = scores.best()
    return token, torch.cat([ids[:, 1:], token], 1), torch.cat([hidden[:, 1:], state], 1)


def _slide_window(pools: Pools, rows: Rows, verdict: Verdict) -> tuple[Tensor, Tensor, Tensor]:
    """The first module's ids, hidden states and positions, as ``[B, W, ...]``."""
    slots = rows.slots.where(rows.budgets > 0, -1)
    seq_lens = torch.full_like(slots, rows.tokens.shape[1])
    step = (*pools, slots, rows.tokens.flatten(), verdict.hidden.flatten(0, 1), seq_lens)
    update_history(*step, verdict.counts)
    inputs = prepare_drafter_inputs(*step, verdict.accepted, verdict.counts, past_lens=rows.lengths)
    shape = (len(slots), pools[0].shape[1])
    return inputs.ids.view(shape), inputs.hidden.view(*shape, -1), inputs.positions.view(shape)
