"""Packed batches for the accept ops, and the op's results as plain lists."""

from typing import NamedTuple

import oracle
import torch
from hypothesis import strategies as st

id_dtypes = st.sampled_from([torch.int32, torch.int64])


class Batch(NamedTuple):
    """On the CPU."""

    logits: torch.Tensor
    drafts: torch.Tensor
    contexts: int
    layout: str
    random: oracle.Random

    def requests(self):
        """Each request's rows of logits, and its drafts."""
        width = self.drafts.shape[1] + 1
        for index in range(self.contexts):
            yield self.logits[index : index + 1], []
        for index, drafts in enumerate(self.drafts.tolist()):
            yield self.logits[self.contexts + index * width :][:width], drafts

    @property
    def size(self):
        return self.contexts + len(self.drafts)

    def moved(self, device, *tensors):
        return [oracle.lay_out(tensor.to(device), self.layout) for tensor in tensors]


@st.composite
def batches(draw):
    """Ties are common, and most drafts are among their row's best."""
    random = oracle.Random(draw(oracle.seeds), draw(oracle.dtypes), "cpu")
    vocabulary = draw(st.sampled_from([5, 130, 1024, 2056, 3001, 40000, 140008, 1, 3]))
    contexts, generations = draw(st.integers(0, 2)), draw(st.sampled_from([3, 1, 6, 0]))
    depth = draw(st.sampled_from([3, 1, 2, 5, 0, 35] if vocabulary < 2000 else [3, 1]))
    logits = random.normal(contexts + generations * (depth + 1), vocabulary, scale=3.0)
    if draw(st.booleans()):
        logits = logits.round()
    for special in draw(st.lists(st.sampled_from([torch.nan, torch.inf, -torch.inf]), max_size=2)):
        logits[
            random.integers(
                0,
                2 * vocabulary * draw(st.sampled_from([0, 1, 1, 1])) + 1,
                *logits.shape,
                dtype=torch.int64,
            )
            == 0
        ] = special
    judged = logits[contexts:].view(generations, depth + 1, vocabulary)[:, :depth]
    ranks = random.integers(
        -draw(st.sampled_from([2, 8, 200])), 3, generations, depth, 1, dtype=torch.int64
    )
    order = judged.float().argsort(dim=-1, descending=True, stable=True)
    drafts = order.gather(-1, ranks.clamp(0, vocabulary - 1))[..., 0]
    for bad in draw(st.lists(st.sampled_from([-1, vocabulary, 2**31 - 1]), max_size=1)):
        drafts[random.integers(0, 5, *drafts.shape, dtype=torch.int64) == 0] = bad
    return Batch(logits, drafts.to(draw(id_dtypes)), contexts, draw(oracle.layouts), random)


def as_lists(results, drafts):
    """Each request's tokens, after checking the form of the results."""
    accepted, counts = results
    assert (accepted.dtype, counts.dtype) == (drafts.dtype, torch.int32)
    assert accepted.shape == (len(counts), drafts.shape[1] + 1)
    rows = list(zip(accepted.tolist(), counts.tolist(), strict=True))
    assert all(set(row[count:]) <= {-1} for row, count in rows)
    return [row[:count] for row, count in rows]
