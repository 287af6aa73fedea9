"""Generated trees, and naive walks over them."""

import random

import oracle
import torch
from hypothesis import strategies as st

BAD_PARENTS = [-1, -5, 2**31 - 1]


@st.composite
def parent_rows(draw, sizes=(7, 1, 2, 32, 33, 70, 256, 1024)):
    """A batch of bushy and deep trees. Some nodes have a parent that is not an earlier node."""
    nodes, requests = draw(st.sampled_from(sizes)), draw(st.sampled_from([2, 1, 5, 0]))
    dice, faults = random.Random(draw(oracle.seeds)), draw(st.sampled_from([0, 0, 0.05]))

    def parent(node, reach):
        if node == 0 or dice.random() < faults:
            return dice.choice([*BAD_PARENTS, node, node + 1])
        return dice.randrange(max(node - reach, 0), node)

    reaches = [dice.choice([1, 3, nodes]) for _ in range(requests)]
    rows = [[parent(node, reach) for node in range(nodes)] for reach in reaches]
    return torch.tensor(rows, dtype=torch.int64).view(requests, nodes)


@st.composite
def choices(draw, most_rank=4):
    rows = draw(
        st.lists(
            st.lists(st.integers(0, most_rank), min_size=1, max_size=4), min_size=1, max_size=8
        )
    )
    prefixes = sorted({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    return [list(prefix) for prefix in draw(st.permutations(prefixes))]


def paths_from_root(parents):
    """By node, for those that are present."""
    paths = {0: [0]}
    for node, parent in enumerate(parents):
        if node and parent in paths:
            paths[node] = [*paths[parent], node]
    return paths


def packed(columns, words):
    bits = sum(1 << column for column in columns)
    return [((bits >> 32 * word) + 2**31) % 2**32 - 2**31 for word in range(words)]


def padded(values, size):
    return [*values, *[-1] * (size - len(values))]


def mover(device, layout="dense", id_dtype=torch.int64):
    def move(values):
        tensor = torch.as_tensor(values)
        dtype = id_dtype if tensor.dtype == torch.int64 else tensor.dtype
        return oracle.lay_out(tensor.to(device, dtype), layout)

    return move
