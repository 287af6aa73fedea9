"""Holds the shape of a static tree, in the forms that users and other engines write."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from mtp_ops.ops.tree.tree_arguments import ABSENT, MAX_NODES
from mtp_ops.runtime import checks


@dataclasses.dataclass(frozen=True)
class DraftTree:
    """Node 0 is the root, and every node comes after its parent. -1 stands for the root's.

    ``ranks`` says which of its parent's best tokens each node takes, from 0.
    """

    parents: tuple[int, ...]
    ranks: tuple[int, ...]

    def __post_init__(self) -> None:
        _check_size("parents", len(self.parents))
        if len(self.ranks) != len(self.parents) or (*self.parents[:1], *self.ranks[:1]) != (-1, -1):
            raise ValueError(
                f"parents and ranks must be as long as each other and start with -1, got "
                f"{self.parents} and {self.ranks}"
            )
        for node in range(1, len(self)):
            checks.integer(f"parents[{node}]", self.parents[node], most=node - 1)
            checks.integer(f"ranks[{node}]", self.ranks[node])
        if len(set(zip(self.parents, self.ranks, strict=True))) < len(self):
            raise ValueError(f"siblings must differ in rank, got {self.ranks}")
        object.__setattr__(self, "parents", tuple(map(int, self.parents)))
        object.__setattr__(self, "ranks", tuple(map(int, self.ranks)))

    def __len__(self) -> int:
        """Counts the nodes, with the root."""
        return len(self.parents)

    @classmethod
    def from_choices(cls, choices: Sequence[Sequence[int]]) -> "DraftTree":
        """Builds a tree from each draft's ranks on the way from the root, in any order.

        Nodes are numbered by depth, then by parent, then by rank.
        """
        rows = _rows_of_integers("choices", choices, MAX_NODES - 1)
        numbers: dict[tuple[int, ...], int] = {(): 0}
        for choice in sorted(rows, key=lambda choice: (len(choice), choice)):
            if not choice:
                raise ValueError("choices has an empty list; the root is not listed")
            if min(choice) < 0:
                raise ValueError(f"choices has a negative rank in {list(choice)}")
            if choice in numbers:
                raise ValueError(f"choices has a duplicate: {list(choice)}")
            if choice[:-1] not in numbers:
                raise ValueError(
                    f"choices has {list(choice)}, but its prefix {list(choice[:-1])} is missing"
                )
            numbers[choice] = len(numbers)
        drafts = list(numbers)[1:]
        return cls(
            (ABSENT, *(numbers[choice[:-1]] for choice in drafts)),
            (ABSENT, *(choice[-1] for choice in drafts)),
        )

    @classmethod
    def from_paths(cls, paths: Sequence[Sequence[int]]) -> "DraftTree":
        """Builds a tree from each leaf's nodes, root first, where -1 pads short and unused rows.

        The nodes keep their numbers, and siblings are ranked in that order.
        """
        parents, seen = {0: ABSENT}, set()
        for row in _rows_of_integers("paths", paths, MAX_NODES):
            path = tuple(itertools.takewhile(lambda node: node >= 0, row))
            if set(row[len(path) :]) - {ABSENT} or path[:1] not in ((), (0,)):
                raise ValueError(f"paths has {list(row)}, which is not 0, its nodes, and then -1")
            if path in seen and path:
                raise ValueError(f"paths has a duplicate: {list(path)}")
            seen.add(path)
            for parent, node in itertools.pairwise(path):
                if node <= parent:
                    raise ValueError(
                        f"paths has {list(path)}, where {node} is not above its parent"
                    )
                if parents.setdefault(node, parent) != parent:
                    raise ValueError(
                        f"paths gives node {node} two parents, {parents[node]} and {parent}"
                    )
        _check_size("paths", max(parents) + 1)
        if missing := set(range(max(parents))) - parents.keys():
            raise ValueError(f"node {min(missing)} is missing from paths")
        ordered = [parents[node] for node in range(len(parents))]
        ranks = [ordered[:node].count(ordered[node]) for node in range(1, len(ordered))]
        return cls(tuple(ordered), (ABSENT, *ranks))

    @property
    def choices(self) -> list[list[int]]:
        """Lists the ranks on the way to each draft, for nodes 1, 2 and so on."""
        return [[self.ranks[node] for node in path[1:]] for path in self._from_root()[1:]]

    @property
    def paths(self) -> list[list[int]]:
        """Lists a row for each leaf, from left to right, padded with -1 to ``max_depth + 1``."""
        inner, width = set(self.parents), self.max_depth + 1
        leaves = sorted(path for path in self._from_root() if path[-1] not in inner)
        return [path + [ABSENT] * (width - len(path)) for path in leaves]

    @property
    def depths(self) -> list[int]:
        return [len(path) - 1 for path in self._from_root()]

    @property
    def max_depth(self) -> int:
        return max(self.depths)

    def _from_root(self) -> list[list[int]]:
        paths = [[0]]
        for node, parent in enumerate(self.parents[1:], 1):
            paths.append([*paths[parent], node])
        return paths


def _check_size(name: str, nodes: int) -> None:
    if nodes > MAX_NODES:
        raise ValueError(f"{name} gives {nodes} nodes, but a tree has at most {MAX_NODES}")


def _listed(name: str, value: Any, kind: str) -> Sequence[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be {kind}, got {value!r}")
    return value


def _rows_of_integers(name: str, value: Any, most: int) -> list[tuple[int, ...]]:
    rows = _listed(name, value, "a list of lists of integers")
    if len(rows) > most:
        raise ValueError(f"{name} has {len(rows)} rows, but a tree has at most {MAX_NODES} nodes")
    return [
        tuple(
            checks.integer(f"{name}[{index}][{place}]", number, least=-(2**63))
            for place, number in enumerate(_listed(f"{name}[{index}]", row, "a list of integers"))
        )
        for index, row in enumerate(rows)
    ]
