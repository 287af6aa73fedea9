"""The ways to draft. Each returns a ``[B, 1]`` column of tokens for each draft."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtp_ops.decoding.compiling import EAGER, Runner
from mtp_ops.decoding.kv_cache import KVCache
from mtp_ops.decoding.model import DraftModule, Target
from mtp_ops.decoding.placement import Grid, Pack
from mtp_ops.decoding.rows import Prompts, Rows, Verdict
from mtp_ops.ops.prepare_drafter_inputs import DrafterInputs, prepare_drafter_inputs
from mtp_ops.ops.update_history import update_history

Pools = tuple[Tensor, Tensor]


class Drafter:
    """Drafts nothing, which makes the loop plain decoding."""

    def __init__(self, target: Target, modules: Sequence[DraftModule] = (), depth: int = 0) -> None:
        self.target, self.modules, self.depth = target, modules, depth
        shapes = [module.layer.entry_shapes for module in modules]
        self.cache = KVCache(shapes, target.dtype, target.device)
        self.pools = self._new_pools(0)

    @property
    def window(self) -> int:
        """Tokens of history that it keeps. A prompt's chunks overlap by as many."""
        return 0

    def widen_pools(self, slots: int) -> bool:
        """Whether they had to be replaced."""
        if too_few := len(self.pools[0]) < slots:
            self.pools = self._new_pools(slots)
        return too_few

    def after_prompts(
        self, rows: Rows, verdict: Verdict, prompts: Prompts, pack: Pack, reach: Tensor
    ) -> list[Tensor]:
        return []

    def after_step(self, run: Runner, rows: Rows, verdict: Verdict, grid: Grid) -> list[Tensor]:
        return []

    def _new_pools(self, slots: int) -> Pools:
        # At least two slots, because a size of one would be compiled apart.
        tokens = torch.zeros(
            max(slots, 2), self.window, dtype=torch.int64, device=self.target.device
        )
        return tokens, tokens.new_zeros(*tokens.shape, self.target.width, dtype=self.target.dtype)

    def _prompt_inputs(self, rows: Rows, verdict: Verdict, prompts: Prompts) -> DrafterInputs:
        step = (*self.pools, rows.slots, prompts.ids, verdict.hidden[0], prompts.seq_lens)
        update_history(*step, verdict.counts, num_contexts=len(rows.slots))
        return prepare_drafter_inputs(
            *step,
            verdict.accepted,
            verdict.counts,
            past_lens=rows.lengths,
            next_chunk_tokens=prompts.next_chunk_tokens,
            num_contexts=len(rows.slots),
        )

    def _forward(
        self, run: Runner, index: int, ids: Tensor, hidden: Tensor, placement: Grid | Pack
    ) -> tuple[Tensor, Tensor]:
        """One module's stem and layer. Also returns the positions, masked where an id is -1."""
        module = self.modules[index]
        hidden, rotary, positions = run(
            _stem, self.target, module, ids, hidden, placement.positions
        )
        cache = self.cache.layer(index, placement._replace(positions=positions))
        return run.layer(module.layer, hidden, rotary, cache), positions


class ReusedModule(Drafter):
    """One module and one cache for all drafts. Each step rewrites the guessed cache entries."""

    def after_prompts(
        self, rows: Rows, verdict: Verdict, prompts: Prompts, pack: Pack, reach: Tensor
    ) -> list[Tensor]:
        inputs = self._prompt_inputs(rows, verdict, prompts)
        hidden, positions = self._forward(EAGER, 0, inputs.ids[None], inputs.hidden[None], pack)
        last = inputs.last_rows[:, None]
        return self._chain(EAGER, hidden[0, last], Grid(rows.starts, positions[0, last], reach))

    def after_step(self, run: Runner, rows: Rows, verdict: Verdict, grid: Grid) -> list[Tensor]:
        hidden, positions = self._forward(run, 0, verdict.accepted, verdict.hidden, grid)
        return self._chain(run, hidden, grid._replace(positions=positions))

    def _chain(self, run: Runner, hidden: Tensor, grid: Grid) -> list[Tensor]:
        drafts, positions = [], grid.positions
        while True:
            token, state, positions = run.drafting(
                _pick, self.target, self.modules[0], hidden, positions
            )
            drafts.append(token)
            if len(drafts) == self.depth:
                return drafts
            hidden, _ = self._forward(run, 0, token, state, grid._replace(positions=positions))


class ModulePerDraft(Drafter):
    """Vanilla MTP: draft j comes from module j, which has its own cache."""

    @property
    def window(self) -> int:
        """The last module's newest K - 1 entries rest on guesses, and a step adds up to K + 1."""
        return 2 * self.depth

    def after_prompts(
        self, rows: Rows, verdict: Verdict, prompts: Prompts, pack: Pack, reach: Tensor
    ) -> list[Tensor]:
        ids, hidden, _, last = self._prompt_inputs(rows, verdict, prompts)
        drafts = []
        for index, module in enumerate(self.modules):
            output, positions = self._forward(EAGER, index, ids[None], hidden[None], pack)
            token, state, _ = _pick(
                self.target, module, output[0, last, None], positions[0, last, None]
            )
            drafts.append(token)
            ids, hidden = ids.roll(-1), hidden.roll(-1, 0)
            ids[last], hidden[last] = token[:, 0], state[:, 0]
        return drafts

    def after_step(self, run: Runner, rows: Rows, verdict: Verdict, grid: Grid) -> list[Tensor]:
        ids, hidden, positions = run(_slide_window, self.pools, rows, verdict)
        grid = grid._replace(positions=positions)
        drafts: list[Tensor] = []
        for index, module in enumerate(self.modules):
            output, _ = self._forward(run, index, ids, hidden, grid)
            token, ids, hidden = run.drafting(
                _pick_and_shift, self.target, module, output, ids, hidden
            )
            drafts.append(token)
        return drafts


def _stem(
    target: Target, module: DraftModule, ids: Tensor, hidden: Tensor, positions: Tensor
) -> tuple[Tensor, Any, Tensor]:
    positions = positions.where(ids >= 0, -1)
    hidden = module.stem(target.embed(ids.clamp(min=0)), hidden)
    return hidden, target.rotary(hidden, positions.clamp(min=0)), positions


def _pick(
    target: Target, module: DraftModule, hidden: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """At each row's last position: the draft, the state to draft on from, and its position."""
    if positions.shape[1] > 1:
        positions, columns = positions.max(1, keepdim=True)
        hidden = hidden.gather(1, columns[:, :, None].expand(-1, -1, hidden.shape[2]))
    state = module.norm(hidden)
    return target.head(state).argmax(-1), state, positions + (positions >= 0)


def _pick_and_shift(
    target: Target, module: DraftModule, output: Tensor, ids: Tensor, hidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    state = module.norm(output[:, -1:])
    token = target.head(state).argmax(-1)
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
