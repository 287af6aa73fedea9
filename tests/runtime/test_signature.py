"""The schema and the checks that follow from an op's annotated fields."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated

import pytest
import torch
from torch import Tensor

import mtp_ops
from mtp_ops.runtime import registry
from mtp_ops.runtime.signature import Ids, Integer, Layout, SameDtype, Signature, Values


class Example(registry.Op):
    pool: Annotated[Tensor, SameDtype("S", "H", written=True)]
    hidden: Annotated[Tensor, Values("B", "H")]
    caches: Annotated[Sequence[Tensor], Layout(written=True)]
    _: KW_ONLY
    count: int = 0
    level: Annotated[int, Integer(least=1, most=4, static=True)] = 1
    scale: float | None = None


class Extended(Example):
    slots: Annotated[Tensor | None, Ids("B")] = None


SIGNATURE = Signature(Extended, anchor="hidden")


def check(**changes):
    given = {"pool": torch.zeros(5, 3), "hidden": torch.zeros(2, 3), "caches": [torch.zeros(1)]}
    arguments = {key: SIGNATURE.type_checks[key](key, x) for key, x in (given | changes).items()}
    values = vars(Extended(**arguments))
    SIGNATURE.check_values(values)
    SIGNATURE.check_devices(values)


def test_the_schema_follows_the_fields():
    assert SIGNATURE.schema("example", tuple[Tensor, Tensor]) == (
        "example(Tensor(a!) pool, Tensor hidden, Tensor(b!)[] caches, Tensor? slots=None, *, "
        "SymInt count=0, int level=1, float? scale=None) -> (Tensor, Tensor)"
    )


def test_right_arguments_pass():
    check(slots=None, scale=None)
    check(slots=torch.zeros(2, dtype=torch.int32), count=7, level=4, scale=2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"hidden": [1.0]}, TypeError, "hidden must be a tensor, got list"),
        ({"caches": [None]}, TypeError, "caches[0] must be a tensor, got NoneType"),
        ({"count": True}, TypeError, "count must be an integer, got True"),
        ({"scale": "1"}, TypeError, "scale must be a number, got '1'"),
        ({"count": -1}, ValueError, "count must be at least 0, got -1"),
        ({"level": 5}, ValueError, "level must be at most 4, got 5"),
        ({"slots": torch.zeros(2)}, TypeError, "slots must have dtype torch.int32 or torch.int64"),
        ({"pool": torch.zeros(5, 3).half()}, TypeError, "pool must have dtype torch.float32, got"),
        ({"hidden": torch.zeros(3)}, ValueError, "hidden must have shape [B, H], got [3]"),
        ({"pool": torch.zeros(5, 4)}, ValueError, "pool must have shape [S, 3] to match hidden"),
        ({"pool": torch.zeros(3).expand(5, 3)}, ValueError, "pool is written"),
        ({"caches": [torch.zeros(1).expand(2)]}, ValueError, "caches[0] is written"),
        ({"pool": torch.zeros(5, 3, device="meta")}, ValueError, "pool is on meta, but hidden is"),
        ({"caches": [torch.zeros(1, device="meta")]}, ValueError, "caches[0] is on meta"),
    ],
)
def test_faults_are_named(changes, error, message):
    with pytest.raises(error) as raised:
        check(**changes)
    assert str(raised.value).startswith(message)


def test_a_direct_call_is_checked_too():
    parents = torch.zeros(1, 2, dtype=torch.int64)
    with pytest.raises(ValueError, match="max_depth must be at least 0, got -1"):
        torch.ops.mtp.tree_accept(parents, parents, parents, max_depth=-1)


@pytest.mark.compat
def test_dynamo_traces_the_type_checks_once_for_all_sizes():
    def step(logits, drafts, cache, ids):
        mtp_ops.cache_compact([cache], ids[:, 0], ids[:, 0], ids)
        return mtp_ops.accept_drafts(logits, drafts, num_contexts=logits.shape[0] - 8)

    graphs = []
    compiled = torch.compile(
        step, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    drafts, ids = torch.zeros(2, 3, dtype=torch.int64), torch.zeros(5, 4, dtype=torch.int64)
    for rows in (11, 12):
        arguments = (torch.randn(rows, 7), drafts, torch.zeros(6, 9), ids)
        torch.testing.assert_close(compiled(*arguments), step(*arguments))
    assert len(graphs) == 1
