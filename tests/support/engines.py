"""Ways to steer a decoder's engine, and to look inside it."""

import itertools

import pytest
import torch
from blocks import block_drafter
from checkpoints import VOCABULARY, checkpoint
from eagles import eagle

import mtp_ops
from mtp_ops.engine.plan import DraftLengths
from mtp_ops.layers.attention_metadata import BLOCK_SIZE

_MAX_PROMPTS = 16
# What `checkpoints.load` takes for each way to draft. Preemption and prefix reuse test them all.
PROPOSERS = {
    "none": lambda: {"drafts": 0},
    "chain": dict,
    "vanilla": lambda: {"use_mtp_vanilla": True},
    "eagle, two layers": lambda: {"speculative_model": eagle(1, layers=2)},
    "eagle tree": lambda: {"speculative_model": eagle(3), "use_dynamic_tree": True},
    "block": lambda: {"speculative_model": block_drafter("dspark")},
    "n-grams": lambda: {"decoding_type": "NGram"},
    "draft model": lambda: {
        "decoding_type": "DraftTarget",
        "speculative_model": checkpoint("qwen2"),
    },
}


def runner_of(decoder):
    return decoder._engine().runner


def scheduler_of(decoder):
    return decoder._engine().scheduler


def graphs_of(decoder):
    return runner_of(decoder).graph_cache.graphs


def set_capture(decoder, captures=True):
    """Also for a decoder that compiles nothing. With capture, the device is a step ahead."""
    runner_of(decoder).captures = captures
    return decoder


def resumed_in(decoder):
    """Returns a list, which gets each sequence that is prefilled again after a preemption."""
    resumed, runner = [], runner_of(decoder)
    execute = runner.execute

    def watch(plan, *args):
        resumed.extend(chunk.sequence for chunk in plan.chunks if chunk.sequence.resumes)
        return execute(plan, *args)

    runner.execute = watch
    return resumed


def steer(decoder, depths):
    """Makes the steps draft and check these lengths, one after another."""
    depths, in_hand = itertools.cycle(depths), [0]

    def choose(plan):
        if not plan.has_work:
            return DraftLengths(0, 0)
        depth = next(depths)
        checked, in_hand[0] = min(in_hand[0], depth), depth if decoder.mtp_modules else 3
        return DraftLengths(checked, in_hand[0])

    decoder._engine()._lengths.choose = choose
    return decoder


def finish_by_replays(decoder, stream):
    """Fails if a step after the stream's first item is not replayed, or waits for the GPU."""
    next(stream)
    runner_of(decoder).model.step = lambda *args: pytest.fail("a step was not replayed")
    torch.cuda.set_sync_debug_mode("error")
    try:
        list(stream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return stream.result


def buffers_of(decoder):
    """Every tensor of the target's and the proposer's caches."""
    model = runner_of(decoder).model
    kinds = [
        kind for cache in (model.cache, model.proposer.cache) for kind in cache._caches.values()
    ]
    return [buffer for kind in kinds for buffer in kind._buffers]


def sequence_of(decoder, prompt_index):
    running = scheduler_of(decoder).running.values()
    return next(sequence for sequence in running if sequence.request.index == prompt_index)


def next_drafts(decoder, prompt_index):
    """Those that a running prompt's next step will check."""
    return (
        runner_of(decoder).model.states.tokens[sequence_of(decoder, prompt_index).slot, 1:].tolist()
    )


def cached_entries(decoder, prompt_index, layer, length, of_proposer=False):
    """A running prompt's first keys and values, as `[length, heads, D]`."""
    model, blocks = runner_of(decoder).model, sequence_of(decoder, prompt_index).blocks
    entries = [blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in range(length)]
    state = (model.proposer if of_proposer else model).cache.layer(layer, None)
    return state.keys[entries], state.values[entries]


class Script:
    """A proposer that drafts given text, and takes the place of the decoder's own.

    That one still runs, and `real_drafts` has its newest drafts for each prompt.
    """

    def __init__(self, decoder):
        runner, device = runner_of(decoder), decoder.model.device
        self._real, runner.model.proposer = runner.model.proposer, self
        # The last rows serve padding.
        self.texts = torch.zeros(_MAX_PROMPTS + 1, 2048, dtype=torch.int64, device=device)
        self.real_drafts = self.texts[:, : decoder.config.num_nodes - 1].clone()
        self._prompts = torch.full_like(runner.model.states.lengths, _MAX_PROMPTS)  # by slot
        execute = runner.execute

        def note_slots(plan, *args):
            for sequence, *_ in plan.chunks:
                self._prompts[sequence.slot] = sequence.request.index
            return execute(plan, *args)

        runner.execute = note_slots

    def __getattr__(self, name):
        return getattr(self._real, name)

    def follow(self, prompts, continuations, wrong=0.0):
        """`wrong` is the share of the tokens that are replaced by others."""
        generator = torch.Generator().manual_seed(1)
        for row, prompt, continuation in zip(self.texts, prompts, continuations, strict=False):
            text = torch.tensor([*prompt, *continuation])
            spoilt = torch.rand(len(text), generator=generator) < wrong
            row[: len(text)] = (text + spoilt) % VOCABULARY
        return self

    def propose(self, run, verified, metadata, depth):
        drafts = self._real.propose(run, verified, metadata, depth)
        if not drafts.tokens:
            return drafts
        prompts, tokens = self._prompts[metadata.slots], torch.cat(drafts.tokens, 1)
        self.real_drafts[prompts, : tokens.shape[1]] = tokens
        return self._replace(drafts, prompts, metadata.positions[:, 0] + verified.counts)

    def _replace(self, drafts, prompts, newest):
        ahead = torch.arange(sum(t.shape[1] for t in drafts.tokens), device=newest.device) + 1
        return drafts._replace(tokens=[self.texts[prompts[:, None], newest[:, None] + ahead]])


class Detour(Script):
    """The text lies on the path to one node, counted from the last. Every other draft is wrong."""

    def __init__(self, decoder, wander=True):
        super().__init__(decoder)
        self.goal, self.wander = self.texts.new_zeros(()), wander
        self.real_parents = self.texts[:, : decoder.config.num_nodes].clone()

    def _replace(self, drafts, prompts, newest):
        size = self.real_drafts.shape[1] + 1
        nodes = torch.arange(size, device=newest.device)
        parents = (nodes - 1).expand(len(newest), -1) if drafts.parents is None else drafts.parents
        depths, mask = mtp_ops.tree_mask(parents)
        goals = size - 1 - (self.goal + newest * self.wander) % size
        seen = mtp_ops.additive_tree_mask(mask)[:, 0] == 0
        on_path = seen.gather(1, goals[:, None, None].expand(-1, 1, size))[:, 0]
        right = self.texts[prompts[:, None], newest[:, None] + depths]
        tokens = right.where(on_path, (right + 1 + nodes % (VOCABULARY - 1)) % VOCABULARY)
        self.real_parents[prompts] = parents.long()
        return drafts._replace(tokens=[tokens[:, 1:]])
