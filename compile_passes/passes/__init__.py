"""Holds a module for each rewrite."""

from collections.abc import Callable

from torch.fx import Graph

from compile_passes.passes import (
    argmax,
    attention,
    eh_proj,
    experts,
    gated_delta,
    linear,
    lm_head_argmax,
    sharded_argmax,
    topk,
    topk_logprobs,
)

# They run in this order, and each takes what those before it have left.
REWRITES: dict[str, Callable[[Graph], None]] = {
    module.NAME: module.apply
    for module in (
        eh_proj,
        topk_logprobs,
        sharded_argmax,
        lm_head_argmax,
        argmax,
        topk,
        attention,
        experts,
        gated_delta,
        linear,
    )
}
