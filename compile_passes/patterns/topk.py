"""Checks for the form of ``topk`` that our ops compute."""

from torch.fx import Node

from compile_passes.patterns.linear import check_supported
from compile_passes.patterns.nodes import Miss, argument, is_last_dim


def check_largest_of_rows(topk: Node, scores: Node) -> None:
    check_supported(scores)
    if not is_last_dim(argument(topk, 2, "dim", -1), scores):
        raise Miss("the topk is not along the last dimension")
    if not argument(topk, 3, "largest", True):
        raise Miss("the topk asks for the smallest")
