"""What runs on the device: a prefill, a sequence's first token and first drafts, and a step.

Only the host's work for grammars and processors waits for the device, and it runs between graphs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp_ops.cache.state_cache import ModelCache
from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.engine.host_work import HostWork
from mtp_ops.engine.inputs import BatchInputs, PrefillInputs, StartInputs
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.attention.visibility import TreeMask
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.ops.tree.tree_mask import tree_mask
from mtp_ops.runtime import torch_compat
from mtp_ops.runtime.compiling import EAGER, CompileWrapper
from mtp_ops.spec_decode.models import Scores, Target, layer_inputs
from mtp_ops.spec_decode.proposers.base import Drafts, HiddenStates, Prefilled, Proposer, Verified
from mtp_ops.spec_decode.proposers.module_calls import newest_of
from mtp_ops.spec_decode.samplers import Sampled, Sampler, SamplerInputs, Settings


class SlotStates(NamedTuple):
    """What a step leaves for the next, so that the host need not see it first.

    Each has a row for each slot, and a last one that padding rows reach as slot -1.
    """

    tokens: Tensor  # [S + 1, N]: the newest token, then the drafts
    parents: Tensor  # [S + 1, N]
    lengths: Tensor  # So many tokens are in the cache. The newest is not.
    deltas: Tensor  # for relaxed acceptance
    rotary_offsets: Tensor  # An image takes up fewer rotary positions than tokens.


class SpeculativeModel:
    """A target and a proposer, with their caches."""

    def __init__(
        self,
        target: Target,
        cache: ModelCache,
        proposer: Proposer,
        config: SpeculativeConfig,
        slots: int,
    ) -> None:
        self.target, self.proposer, self._has_trees = target, proposer, config.has_trees
        self._adapts = config.adapts
        self.cache, self.host, device = cache, HostWork(), target.device
        proposer.read_from(cache)
        chain = torch.arange(config.num_nodes, device=device).repeat(slots + 1, 1) - 1
        self.states = SlotStates(
            torch.zeros_like(chain),
            chain,
            chain.new_zeros(slots + 1),
            chain.new_zeros(slots + 1, dtype=torch.float32),
            chain.new_zeros(slots + 1),
        )
        # A prefill leaves the final and the aux states of each prompt's last token here.
        shape = 1 + len(proposer.aux_layers), slots, 1, target.hidden_size
        self._last_hidden = chain.new_zeros(shape, dtype=target.dtype)

    def prefill(self, run: CompileWrapper, inputs: PrefillInputs) -> None:
        """Fills both caches from chunks of prompts."""
        target = self.target
        embeds, positions = target.embed(inputs.tokens), inputs.positions
        if inputs.images is not None:
            embeds = embeds.index_copy(1, inputs.images.rows, inputs.images.embeds[None].to(embeds))
            positions = inputs.images.rotary_positions
        finite = _all_finite(target, embeds)
        rotary = layer_inputs(target, inputs.tokens, embeds, positions)
        metadata = AttentionMetadata(inputs.positions, inputs.entries[0], finite=finite)
        last, aux = self._layers(run, embeds, rotary, metadata)
        inputs.finite.copy_(finite[0].flatten(1).all(1))
        hidden = HiddenStates(target.norm(last), aux)
        for kept, states in zip(self._last_hidden, (hidden.final, *aux), strict=True):
            kept[: len(inputs.last_rows), 0] = states[0, inputs.last_rows]
        prefilled = Prefilled(hidden, inputs.tokens, inputs.next_tokens, inputs.entries)
        self.proposer.prefill(run, prefilled, metadata)

    def wake_drafter(self, run: CompileWrapper, inputs: PrefillInputs) -> None:
        """Fills the drafter's cache from the tokens that came while it rested."""
        metadata = AttentionMetadata(inputs.positions, inputs.entries[0])
        self.proposer.read(run, inputs.tokens, metadata)

    def first_token(self, batch: BatchInputs, inputs: StartInputs, sampler: Sampler) -> None:
        """Reports the first token of each sequence whose prefill has just ended."""
        states, slots, known = self.states, batch.slots, inputs.known_tokens
        final = self._last_hidden[0, : len(slots)]
        states.deltas[slots], states.rotary_offsets[slots] = inputs.deltas, inputs.rotary_offsets
        newest = states.tokens[slots, :1]  # Only drafts are read, and there are none yet.
        choices = self._choices(batch, sampler, newest, None, inputs.positions, known)
        sampled = sampler(Scores(self.target.head, final), choices)
        tokens = known.where(known >= 0, sampled.tokens[:, 0])[:, None]
        finite = torch.ones_like(tokens, dtype=torch.bool)  # The prefill has its own flags.
        _report(batch, tokens, sampled.counts, finite, ~finite)
        _record(batch, sampled._replace(tokens=tokens))

    def first_drafts(self, batch: BatchInputs, positions: Tensor, depth: int) -> None:
        """Drafts on from that report, which is on its way to the host meanwhile."""
        final, *aux = self._last_hidden[:, : len(batch.slots)]
        counts, tokens = batch.report[:, 0].clone(), batch.report[:, 3:4].clone()
        noise = _draft_noise(batch.settings, positions, counts)
        verified = Verified(HiddenStates(final, tuple(aux)), tokens, counts, None, noise)
        drafts = self._propose(EAGER, verified, _metadata(batch, positions), depth)
        _keep(self.states, batch.slots, positions, tokens, counts, drafts)

    def step(
        self, run: CompileWrapper, batch: BatchInputs, sampler: Sampler, size: int, depth: int
    ) -> None:
        """Verifies each sequence's first ``size`` tokens, keeps the accepted, and drafts again."""
        target, states = self.target, self.states
        checked = states.tokens[:, :size]
        if self._adapts:
            torch_compat.mark_dynamic(checked, 1)  # All sizes then share a compilation.
        tokens, parents, embeds, rotary, positions, entries, mask, finite = run(
            _embed, target, states._replace(tokens=checked), batch, self._has_trees
        )
        tree = None if mask is None else TreeMask(mask, positions[:, 0])
        metadata = AttentionMetadata(
            positions, entries, batch.block_table, batch.slots, tree, finite, parents
        )
        last, aux = self._layers(run, embeds, rotary, metadata)

        choices = self._choices(batch, sampler, tokens, parents, positions)
        verifying = (EAGER if sampler.needs.processors else run).verifying
        final, finite, sampled, noise = verifying(_verify, target, sampler, last, finite, choices)
        tokens, counts, nodes, _ = sampled
        _record(batch, sampled)
        self.cache.commit(metadata, counts, nodes)
        verified = Verified(HiddenStates(final, aux), tokens, counts, nodes, noise)
        drafts = self._propose(run, verified, metadata, depth)
        run(_commit, states, batch, positions, tokens, counts, finite, drafts)

    def _propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata, depth: int
    ) -> Drafts:
        """Fills a short chain up with zeros, so that what follows is compiled only once."""
        drafts = self.proposer.propose(run, verified, metadata, depth)
        if not self._adapts:
            return drafts
        zeros = self.states.tokens.new_zeros(len(verified.tokens), self.proposer.depth - depth)
        return Drafts([torch.cat([*drafts.tokens, zeros], 1)])

    def _choices(
        self,
        batch: BatchInputs,
        sampler: Sampler,
        tokens: Tensor,
        parents: Tensor | None,
        positions: Tensor,
        known_tokens: Tensor | None = None,
    ) -> SamplerInputs:
        """Has the host fill in the masks, and returns all that the sampler needs."""
        if batch.settings.masks is not None:
            self.host.fill_masks(batch.settings.masks)
        return SamplerInputs(
            tokens, parents, positions, batch.slots, self.states.deltas, batch.settings,
            known_tokens, self.host.override if sampler.needs.processors else None,
        )  # fmt: skip

    def _layers(
        self, run: CompileWrapper, hidden: Tensor, rotary: Any, metadata: AttentionMetadata
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the last layer's output, and the inputs of the proposer's aux layers."""
        wanted, cache = self.proposer.aux_layers, self.cache.for_pass(run)
        inputs = {0: hidden} if 0 in wanted else {}
        for index, layer in enumerate(self.target.layers):
            hidden = run.layer(layer, hidden, rotary, cache.layer(index, metadata))
            if index + 1 in wanted:
                inputs[index + 1] = hidden
        return hidden, tuple(inputs[index] for index in wanted)


def _all_finite(target: Target, hidden: Tensor) -> Tensor:
    """Returns a flag for each value that a layer caches of each token, for the layers to clear."""
    return hidden.new_ones(*hidden.shape[:2], *target.flags_shape, dtype=torch.bool)


def _metadata(batch: BatchInputs, positions: Tensor) -> AttentionMetadata:
    metadata = AttentionMetadata(positions, positions, batch.block_table, batch.slots)
    return metadata._replace(entries=metadata.entries_at(positions))


def _embed(target: Target, states: SlotStates, batch: BatchInputs, trees: bool) -> tuple[Any, ...]:
    """Gathers the batch's tokens from their slots, and makes the first layer's inputs."""
    tokens, lengths = states.tokens[batch.slots], states.lengths[batch.slots, None]
    offsets = depths = torch.arange(tokens.shape[1], device=tokens.device)
    parents = mask = None
    if trees:
        parents = states.parents[batch.slots]
        depths, mask = tree_mask(parents)
    embeds = target.embed(tokens)
    places = lengths + states.rotary_offsets[batch.slots, None] + depths
    rotary = layer_inputs(target, tokens, embeds, places)
    positions = (lengths + offsets).where(batch.slots[:, None] >= 0, -1)
    entries = _metadata(batch, positions).entries
    return tokens, parents, embeds, rotary, positions, entries, mask, _all_finite(target, embeds)


def _verify(
    target: Target, sampler: Sampler, hidden: Tensor, finite: Tensor, choices: SamplerInputs
) -> tuple[Tensor, Tensor, Sampled, Noise | None]:
    """Returns the final states, the accepted path's flags, that path, and the drafts' noise."""
    hidden = target.norm(hidden)
    sampled = sampler(Scores(target.head, hidden), choices)
    finite = finite.flatten(2).all(2)
    if sampled.nodes is not None:
        finite = finite.gather(1, sampled.nodes.clamp(min=0).long())
    noise = _draft_noise(choices.settings, choices.positions, sampled.counts)
    return hidden, finite, sampled, noise


def _draft_noise(settings: Settings, positions: Tensor, counts: Tensor) -> Noise | None:
    if settings.sampling is None:
        return None
    return settings.sampling.noise_at(positions[:, :1] + counts[:, None] + 1)


def _record(batch: BatchInputs, sampled: Sampled) -> None:
    """Counts the new tokens for the penalties, and leaves their log-probabilities for the host."""
    if batch.settings.penalties is not None:
        batch.settings.penalties.add_to_replies(sampled.tokens)
    for buffer, values in zip(batch.logprobs or (), sampled.logprobs or (), strict=True):
        buffer[:, : values.shape[1]] = values


def _commit(
    states: SlotStates,
    batch: BatchInputs,
    positions: Tensor,
    tokens: Tensor,
    counts: Tensor,
    finite: Tensor,
    drafts: Drafts,
) -> None:
    # The draft for the last token's place was either rejected or not checked.
    places = counts[:, None].long().clamp(max=states.tokens.shape[1] - 1)
    foreseen = states.tokens[batch.slots[:, None], places] == newest_of(tokens, counts)
    _report(batch, tokens, counts, finite, foreseen)
    _keep(states, batch.slots, positions, tokens, counts, drafts)


def _report(
    batch: BatchInputs, tokens: Tensor, counts: Tensor, finite: Tensor, foreseen: Tensor
) -> None:
    counts, width = counts[:, None].long(), tokens.shape[1]
    places = torch.arange(width, device=tokens.device)
    finite_counts = places.where(~finite, width).amin(1, keepdim=True)
    batch.report[:, : 3 + width] = torch.cat([counts, finite_counts, foreseen, tokens], 1)


def _keep(
    states: SlotStates,
    slots: Tensor,
    positions: Tensor,
    tokens: Tensor,
    counts: Tensor,
    drafts: Drafts,
) -> None:
    """Leaves the newest token and the drafts for the next step."""
    states.tokens[slots] = torch.cat([newest_of(tokens, counts), *drafts.tokens], 1)
    if drafts.parents is not None:
        states.parents[slots] = drafts.parents.long()
    states.lengths[slots] = positions[:, 0] + counts
