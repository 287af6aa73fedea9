import pytest
import torch
import trees
from hypothesis import given

from mtp_ops import DraftTree


def test_both_forms_of_a_small_tree():
    tree = DraftTree.from_choices([[0], [0, 0], [1], [0, 1]])
    assert tree.parents == (-1, 0, 0, 1, 1)
    assert tree.paths == [[0, 1, 3], [0, 1, 4], [0, 2, -1]]
    assert DraftTree.from_paths(torch.tensor([*tree.paths, [-1] * 3, [-1] * 3])) == tree


def test_rank_gaps_are_kept():
    assert DraftTree.from_choices([[20], [0]]).ranks == (-1, 0, 20)


@given(trees.choices())
def test_round_trips(choices):
    tree = DraftTree.from_choices(choices)
    assert tree.choices == sorted(choices, key=lambda choice: (len(choice), choice))
    assert tree.depths == [0, *map(len, tree.choices)]
    assert DraftTree.from_paths(tree.paths).parents == tree.parents


@pytest.mark.parametrize(
    ("form", "rows", "message"),
    [
        ("choices", [[0], [1], [0]], r"duplicate: \[0\]"),
        ("choices", [[0, 0]], r"\[0, 0\], but its prefix \[0\] is missing"),
        ("choices", [[0], [0, -1]], r"negative rank in \[0, -1\]"),
        ("choices", [[]], "empty list"),
        ("choices", [[rank] for rank in range(1024)], "at most 1024 nodes"),
        ("paths", [[0, 1], [0, 1]], r"duplicate: \[0, 1\]"),
        ("paths", [[0, 2]], "node 1 is missing"),
        ("paths", [[1, 2]], "is not 0, its nodes, and then -1"),
        ("paths", [[0, -1, 1]], "is not 0, its nodes, and then -1"),
        ("paths", [[0, 1, -2]], "is not 0, its nodes, and then -1"),
        ("paths", [[0, 2, 1]], "1 is not above its parent"),
        ("paths", [[0, 1, 3], [0, 2, 3]], "node 3 two parents"),
        ("paths", [[0, 10**12]], "at most 1024"),
    ],
)
def test_faults_are_named(form, rows, message):
    with pytest.raises(ValueError, match=message):
        getattr(DraftTree, f"from_{form}")(rows)


@pytest.mark.parametrize("rows", ["[[0]]", [0], [[0.0]], [[True]], None])
def test_other_types_are_refused(rows):
    with pytest.raises(TypeError, match="choices"):
        DraftTree.from_choices(rows)
