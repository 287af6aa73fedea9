"""Each op on each of its paths: the measurements behind mtp_ops/ops/gemm/planning.py."""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path

import head_model as head
import timing
import torch
from torch import Tensor

import mtp_ops
from mtp_ops.runtime import bindings

Op = Callable[[head.Weights, head.Inputs], Tensor]


def eh_proj(weights: head.Weights, inputs: head.Inputs) -> Tensor:
    enorm, hnorm, _ = weights.norms
    return mtp_ops.eh_proj(
        weights.table, inputs.hidden, enorm, hnorm, weights.eh_proj, ids=inputs.ids
    )


def lm_head_argmax(weights: head.Weights, inputs: head.Inputs) -> Tensor:
    outputs = mtp_ops.lm_head_outputs(
        inputs.hidden, weights.lm_head, norm_weight=weights.norms[2], values=True
    )
    assert outputs.values is not None
    return outputs.values  # unlike tokens, these agree between paths at a near tie


def on_path(path: str, op: Op, weights: head.Weights, inputs: head.Inputs) -> Tensor:
    os.environ[bindings.PATH_VARIABLE] = path
    return op(weights, inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=head.SHAPES, default=list(head.SHAPES))
    parser.add_argument("--tokens", nargs="+", type=timing.positive, default=[1, 16, 32, 64, 128])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    dtype = getattr(torch, arguments.dtype)
    for name in arguments.shapes:
        all_weights = head.rotating_weights(head.SHAPES[name], dtype)
        for op, used in ((eh_proj, all_weights), (lm_head_argmax, all_weights[: head.MIN_CALLS])):
            for tokens in arguments.tokens:
                inputs = head.random_inputs(head.SHAPES[name], tokens, dtype)
                contenders = {
                    path: [functools.partial(on_path, path, op, copy, inputs) for copy in used]
                    for path in ("auto", "matmul")
                }
                expected = contenders["matmul"][0]()
                for calls in contenders.values():
                    torch.testing.assert_close(calls[0](), expected, rtol=0.02, atol=0.02)
                times = timing.graph_microseconds(contenders, rounds=3)
                results.add({"shape": name, "op": op.__name__, "tokens": tokens, **times})


if __name__ == "__main__":
    main()
