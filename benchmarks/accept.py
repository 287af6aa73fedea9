"""The accept ops against stock Inductor, and against softmax and FlashInfer's chain sampling.

The sampled rows need FlashInfer.
"""

import argparse
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import timing
import torch
from torch import Tensor

import mtp_ops

VOCABULARY, DRAFTS = 129280, 3
TOP_K, DELTA, BEGIN, END = 10, 0.6, 128798, 128799
LOGIT_SPREAD = 3.0
MODES = ("default", "max-autotune-no-cudagraphs")


class Inputs(NamedTuple):
    logits: Tensor
    drafts: Tensor
    draft_probs: Tensor
    uniforms: Tensor
    delta: Tensor
    slots: Tensor


Contender = Callable[[Inputs], Any]


def random_inputs(batch: int) -> Inputs:
    """The drafter is the target with noise, so that some drafts pass and some fail."""
    logits = torch.randn(batch, DRAFTS + 1, VOCABULARY, device="cuda") * LOGIT_SPREAD
    draft_probs = (logits[:, :-1] + torch.randn_like(logits[:, :-1])).softmax(-1)
    drafts = draft_probs.flatten(0, 1).multinomial(1).view(batch, DRAFTS).int()
    uniforms = torch.rand(batch, DRAFTS + 1, device="cuda")
    delta, slots = torch.full((batch,), DELTA, device="cuda"), torch.arange(batch, device="cuda")
    return Inputs(logits.flatten(0, 1).bfloat16(), drafts, draft_probs, uniforms, delta, slots)


def keep_leading(passes: Tensor, drafts: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
    passed = passes.int().cumprod(1).sum(1, keepdim=True)
    depths = torch.arange(DRAFTS + 1, device="cuda")
    tail = best.where(depths == passed, -1)
    tokens = torch.nn.functional.pad(drafts, (0, 1)).where(depths < passed, tail)
    return tokens.int(), (passed[:, 0] + 1).int()


def torch_greedy(x: Inputs) -> tuple[Tensor, Tensor]:
    best = x.logits.argmax(-1).view(-1, DRAFTS + 1)
    return keep_leading(best[:, :-1] == x.drafts, x.drafts, best)


def torch_relaxed(x: Inputs, *, by_counting: bool) -> tuple[Tensor, Tensor]:
    """With a top-k, or by counting the better tokens as our kernel does."""
    probabilities = x.logits.float().softmax(-1).view(-1, DRAFTS + 1, VOCABULARY)
    drafts = x.drafts[:, :, None].long()
    drafted = probabilities[:, :-1].gather(2, drafts)
    if by_counting:
        top, best = probabilities.max(-1)
        in_top = (probabilities[:, :-1] > drafted).sum(2) < TOP_K
    else:
        tops, ids = probabilities.topk(TOP_K)
        top, best, in_top = tops[..., 0], ids[..., 0], (ids[:, :-1] == drafts).any(2)
    near = in_top & (drafted[..., 0] >= top[:, :-1] - x.delta[x.slots, None])
    tokens, counts = keep_leading(near, x.drafts, best)
    delta = x.delta[x.slots]
    for column in tokens.unbind(1):
        delta = torch.where(column == BEGIN, DELTA, torch.where(column == END, 0.0, delta))
    x.delta[x.slots] = delta
    return tokens, counts


def our_greedy(x: Inputs) -> tuple[Tensor, Tensor]:
    return mtp_ops.accept_drafts(x.logits, x.drafts)


def our_relaxed(x: Inputs) -> tuple[Tensor, Tensor]:
    return mtp_ops.accept_drafts_relaxed(
        x.logits, x.drafts, x.delta, x.slots,
        top_k=TOP_K, relaxed_delta=DELTA, begin_think=BEGIN, end_think=END,
    )  # fmt: skip


def our_sampled(x: Inputs, **settings: Any) -> tuple[Tensor, Tensor]:
    return mtp_ops.accept_drafts_sampled(
        x.logits, x.drafts, draft_probs=x.draft_probs, uniforms=x.uniforms, **settings
    )


def flashinfer_contenders() -> dict[str, Contender]:
    """Its sampler takes fp32 probabilities; each way to get them is tried."""
    import flashinfer

    def softmax(logits: Tensor) -> Tensor:
        return logits.softmax(-1, dtype=torch.float32)

    def chain(x: Inputs, normalise: Callable[[Tensor], Tensor]) -> Any:
        target = normalise(x.logits).view(-1, DRAFTS + 1, VOCABULARY)
        return flashinfer.sampling.chain_speculative_sampling(
            x.draft_probs, x.drafts, target, seed=1, offset=0
        )

    ways = {"eager": softmax, "flashinfer": flashinfer.sampling.softmax}
    ways |= {mode: torch.compile(softmax, dynamic=False, mode=mode) for mode in MODES}
    return {name: functools.partial(chain, normalise=way) for name, way in ways.items()}


def inductor_contenders(*functions: Callable[[Any], Any]) -> dict[str, Contender]:
    return {
        f"{index} {mode}": torch.compile(function, dynamic=False, mode=mode)
        for index, function in enumerate(functions)
        for mode in MODES
    }


def measure(
    results: timing.Results, name: str, ours: Contender, peers: Mapping[str, Contender], batch: int
) -> None:
    size_bytes = batch * (DRAFTS + 1) * VOCABULARY * 2
    copies = [random_inputs(batch) for _ in range(timing.copies_past_l2(size_bytes))]
    on_cpu = ours(Inputs(*(tensor.cpu() for tensor in copies[0])))
    for result, expected in zip(ours(copies[0]), on_cpu, strict=True):
        # A draw on the border between two tokens may round either way.
        assert (result.cpu() != expected).sum() <= (batch // 16 if "sampled" in name else 0), name
    read = timing.fastest_read([x.logits for x in copies])
    contenders = {"floor": lambda x: read(x.logits), "mtp": ours, **peers}
    times = timing.each_microseconds(contenders, [(x,) for x in copies])
    row: dict[str, Any] = {"op": name, "batch": batch, "floor": times["floor"], "mtp": times["mtp"]}
    if peers:
        best = min(peers, key=times.__getitem__)
        row |= {"peer": times[best], "which": best, "speed-up": times[best] / times["mtp"]}
    results.add(row)


@torch.no_grad()
def main() -> None:
    ops = ["greedy", "relaxed", "sampled", "filtered"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops)
    parser.add_argument("--batches", nargs="+", type=timing.positive, default=[1, 64])
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    torch.manual_seed(0)
    for op in arguments.ops:
        for batch in arguments.batches:
            torch.compiler.reset()
            if op == "greedy":
                measure(results, op, our_greedy, inductor_contenders(torch_greedy), batch)
            elif op == "relaxed":
                forms = (functools.partial(torch_relaxed, by_counting=way) for way in (False, True))
                measure(results, op, our_relaxed, inductor_contenders(*forms), batch)
            elif op == "sampled":
                measure(results, op, our_sampled, flashinfer_contenders(), batch)
            else:
                for settings in ({"top_k": 50}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}):
                    ours = functools.partial(our_sampled, **settings)
                    measure(results, f"sampled, {' and '.join(settings)}", ours, {}, batch)


if __name__ == "__main__":
    main()
