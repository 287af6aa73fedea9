"""An engine's tree step from the ops: state in pools by slot, mixed batches and chunked prompts.

The model is a toy whose next token is a hash of the tokens that it attends to, so a wrong mask,
cache move or slot shows in the text. The drafter knows the hash, but puts its right guess second.
"""

import argparse
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import mtp_ops

TREE = mtp_ops.DraftTree.from_choices([[0], [1], [0, 0], [1, 0], [1, 1]])
VOCABULARY, CAPACITY, CHUNK = 101, 128, 4
NODES, DEPTH = len(TREE), TREE.max_depth


def next_tokens(keys: Tensor, seen: Tensor) -> Tensor:
    """The toy's attention: ``keys`` ``[B, L]`` under a mask ``[B, T, L]``."""
    return (keys[:, None] * seen).sum(2) % VOCABULARY


def keys_of(tokens: Tensor, positions: Tensor) -> Tensor:
    return (tokens + 1) * (positions + 1) + positions * positions


def plain(prompt: list[int], count: int) -> list[int]:
    text = torch.tensor(prompt)
    for _ in range(count):
        following = keys_of(text, torch.arange(len(text))).sum() % VOCABULARY
        text = torch.cat([text, following[None]])
    return text[len(prompt) :].tolist()


class Chunk(NamedTuple):
    slot: int
    ids: list[int]
    next_token: int  # with which the prompt goes on, or -1


class Engine:
    """Each pool has one row more than there are slots. Writes to slot -1 land in that spare row."""

    def __init__(self, slots: int, device: str) -> None:
        def pool(*shape: int) -> Tensor:
            return torch.zeros(slots + 1, *shape, dtype=torch.int64, device=device)

        self.cache, self.draft_cache, self.lengths = pool(CAPACITY), pool(CAPACITY), pool()
        self.tokens, self.parents = pool(NODES), pool(NODES)
        self.output, self.output_lens = pool(CAPACITY), pool()

    def admit(self, slot: int) -> None:
        self.lengths[slot] = self.output_lens[slot] = 0

    def step(self, chunks: list[Chunk], generating: list[int]) -> None:
        """Context requests come first. Nothing here reads a tensor on the host."""
        tensor, contexts = self.lengths.new_tensor, len(chunks)
        slots = tensor([chunk.slot for chunk in chunks] + generating)
        following = tensor([chunk.next_token for chunk in chunks] + [-1] * len(generating))
        sizes = [len(chunk.ids) for chunk in chunks] + [NODES] * len(generating)
        seq_lens = tensor(sizes)

        # Pack: dense rows from the pools. The target sees a chunk as a chain.
        past, tokens, parents = self.lengths[slots], self.tokens[slots], self.parents[slots]
        for row, chunk in enumerate(chunks):
            tokens[row, : len(chunk.ids)] = tensor(chunk.ids)
            parents[row] = tensor([i - 1 if i < len(chunk.ids) else -1 for i in range(NODES)])
        targets, keys = self._run_target(slots, past, tokens, parents)

        # A context request accepts the one token after its last row, and has nothing to move.
        targets[:contexts, :1] = targets[:contexts].gather(1, seq_lens[:contexts, None] - 1)
        parents[:contexts] = -1
        paths = mtp_ops.tree_accept(targets, tokens, parents, max_depth=DEPTH)
        mtp_ops.cache_compact(self.cache, slots, past, paths.nodes)

        # The drafter's cache is filled for every request, also for an unfinished prompt.
        input_ids, states = (
            torch.cat([row[:size] for row, size in zip(grid, sizes, strict=True)])
            for grid in (tokens, keys)
        )
        inputs = mtp_ops.draft_inputs(
            input_ids, seq_lens, past, *paths, num_contexts=contexts, next_chunk_tokens=following
        )
        lengths, new_tokens = self._run_drafter(slots, states, inputs)
        self.lengths[slots] = lengths

        # Unpack. An unfinished prompt has no token and no tree yet, so it gets slot -1.
        slots = slots.where(following < 0, -1)
        places = self.output_lens[slots, None] + torch.arange(DEPTH + 1, device=slots.device)
        self.output[slots[:, None], places % CAPACITY] = paths.tokens
        self.output_lens[slots] += paths.counts
        self.tokens[slots], self.parents[slots] = new_tokens, tensor(TREE.parents)

    def _run_target(
        self, slots: Tensor, past: Tensor, tokens: Tensor, parents: Tensor
    ) -> tuple[Tensor, Tensor]:
        depths, packed = mtp_ops.tree_mask(parents)
        keys = keys_of(tokens, past[:, None] + depths)
        self.cache[slots[:, None], past[:, None] + torch.arange(NODES, device=past.device)] = keys
        mask = mtp_ops.additive_tree_mask(packed, past, CAPACITY)
        return next_tokens(self.cache[slots], mask[:, 0] == 0), keys

    def _run_drafter(self, slots: Tensor, states: Tensor, inputs: Any) -> tuple[Tensor, Tensor]:
        """Each request's new length, and its next tree's tokens."""
        rows = torch.arange(len(states), device=slots.device)
        owners = F.pad(slots, (0, 1), value=-1)[torch.searchsorted(inputs.last_rows, rows)]
        self.draft_cache[owners, inputs.positions] = states[inputs.hidden_rows]
        lengths, roots = inputs.positions[inputs.last_rows] + 1, inputs.ids[inputs.last_rows]

        cached = torch.arange(CAPACITY, device=slots.device) < lengths[:, None]
        tokens = [roots]
        sums = [(self.draft_cache[slots] * cached).sum(1) + keys_of(roots, lengths)]
        _, *drafts = zip(TREE.parents, TREE.ranks, TREE.depths, strict=True)
        for parent, rank, depth in drafts:
            tokens.append((sums[parent] + rank - 1) % VOCABULARY)
            sums.append(sums[parent] + keys_of(tokens[-1], lengths + depth))
        return lengths, torch.stack(tokens, 1)


def serve(
    prompts: list[list[int]], count: int, slots: int, device: str
) -> tuple[list[list[int]], int]:
    """The replies, and the number of steps. A waiting prompt takes the first free slot."""
    engine, waiting, steps = Engine(slots, device), list(enumerate(prompts)), 0
    running: dict[int, tuple[int, list[int]]] = {}  # by slot: the request, and its unread ids
    replies: list[list[int]] = [[] for _ in prompts]
    while waiting or running:
        for slot in [slot for slot in range(slots) if slot not in running][: len(waiting)]:
            engine.admit(slot)
            running[slot] = waiting.pop(0)
        chunks = [
            Chunk(slot, unread[:CHUNK], [*unread[CHUNK:], -1][0])
            for slot, (_, unread) in running.items()
            if unread
        ]
        engine.step(chunks, [slot for slot, (_, unread) in running.items() if not unread])
        steps += 1
        for slot, (request, unread) in list(running.items()):
            running[slot] = request, unread[CHUNK:]
            if engine.output_lens[slot] >= count:
                replies[request] = engine.output[slot, :count].tolist()
                del running[slot]
    return replies, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    prompts = [list(range(length, 2 * length)) for length in (3, 14, 1, 8, 9)]
    replies, steps = serve(prompts, 16, 2, parser.parse_args().device)
    for prompt, reply in zip(prompts, replies, strict=True):
        verdict = "as" if reply == plain(prompt, 16) else "NOT as"
        print(f"{reply}, {verdict} plain decoding gives")
    print(f"{sum(map(len, replies))} tokens in {steps} steps, with two slots")


if __name__ == "__main__":
    main()
