"""Trees: their bookkeeping, the vocabulary top-k, a whole step with EAGLE-3, and real acceptance.

python benchmarks/tree.py --json results/tree.json
python benchmarks/tree.py --parts acceptance --checkpoint results/smollm2-mtp   # needs no GPU
"""

import argparse
import copy
import functools
from pathlib import Path
from typing import Any, NamedTuple

import generate
import models
import timing
import tokens_per_step
import torch
from accept import inductor_contenders
from torch import Tensor

import mtp_ops
from mtp_ops import SpeculativeConfig
from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.drafters.eagle_module import EagleLayout, EagleModule
from mtp_ops.spec_decode.proposers.tree_shapes import DynamicShape

PARTS = ("bookkeeping", "logits", "step", "acceptance")
DEPTH, K = 5, 8
VOCABULARY, DRAFT_VOCABULARY = 128256, 32000
LOGIT_SPREAD = 3.0
REPEATS = 20  # of a short call in one graph


def dynamic_tree(nodes: int, k: int = K) -> SpeculativeConfig:
    return SpeculativeConfig(
        max_draft_len=DEPTH,
        use_dynamic_tree=True,
        dynamic_tree_max_topK=k,
        max_total_draft_tokens=nodes - 1,
    )


class Bookkeeping:
    """A step's tree ops, on the results that the drafter and the target would give."""

    def __init__(self, batch: int, nodes: int, device: str) -> None:
        torch.manual_seed(0)
        logits = (torch.randn(DEPTH, batch, K, 64, device="cpu") * LOGIT_SPREAD).unbind()
        best = [mtp_ops.topk_logprobs(each, K) for each in (logits[0][:, :1], *logits[1:])]
        self._levels = [(logprobs.to(device), ids.to(device)) for logprobs, ids in best]
        self._shape = DynamicShape(K, DEPTH, nodes, torch.device(device))
        self._lengths = torch.full((batch,), nodes, device=device)
        drafts = self.grow_and_prune()
        assert drafts.parents is not None
        self._tokens, self._parents = (
            torch.nn.functional.pad(drafts.tokens[0], (1, 0)),
            drafts.parents,
        )
        # The target agrees with the last node, and so the deepest path is accepted.
        depths, mask = mtp_ops.tree_mask(self._parents)
        on_path = mtp_ops.additive_tree_mask(mask)[:, 0, -1] == 0
        followers = torch.zeros_like(depths).scatter_add_(1, depths, self._tokens * on_path)
        self._targets = followers.gather(1, depths + 1)
        self.paths = self.accept()

    def mask(self) -> Any:
        return mtp_ops.tree_mask(self._parents)

    def accept(self) -> Any:
        return mtp_ops.tree_accept(self._targets, self._tokens, self._parents, max_depth=DEPTH)

    def draft_inputs(self) -> Any:
        return mtp_ops.draft_inputs(
            self._tokens.flatten(), self._lengths, self._lengths, *self.paths
        )

    def grow_and_prune(self) -> Any:
        """With each frontier's mask, exactly as the decoder does it."""
        levels = iter(self._levels)
        return self._shape.draft(lambda frontier, k: next(levels), len(self._lengths))

    def everything(self) -> Any:
        return self.mask(), self.accept(), self.draft_inputs(), self.grow_and_prune()


def measure_bookkeeping(results: timing.Results) -> None:
    for batch, nodes in ((1, 64), (32, 64), (1024, 256)):
        ours, expected = (Bookkeeping(batch, nodes, device) for device in ("cuda", "cpu"))
        torch.testing.assert_close(ours.everything(), expected.everything(), check_device=False)
        parts = ("mask", "accept", "draft_inputs", "grow_and_prune", "everything")
        times = timing.each_microseconds(
            {name: getattr(ours, name) for name in parts}, [()] * REPEATS
        )
        results.add(
            {"batch": batch, "nodes": nodes, **times, "cache move": cache_move(ours.paths.nodes)}
        )


def cache_move(nodes: Tensor) -> float | str:
    """Of Llama-3-8B's keys and values, with other entries in each call."""
    batch, size = len(nodes), int(nodes.max()) + 1
    if batch > 32:
        return ""
    shape = (64, batch, size * REPEATS, 8, 128)
    caches = torch.zeros(shape, dtype=torch.bfloat16, device="cuda").unbind()
    slots = torch.arange(batch, device="cuda")
    calls = [(caches, slots, torch.full_like(slots, i * size), nodes) for i in range(REPEATS)]
    return timing.each_microseconds({"move": mtp_ops.cache_compact}, calls)["move"]


class Logits(NamedTuple):
    values: Tensor
    uniforms: Tensor


def torch_topk(x: Logits) -> Any:
    return x.values.log_softmax(-1, dtype=torch.float32).topk(K)


def torch_topk_first(x: Logits) -> Any:
    """Selects among the 16-bit logits, which is quicker."""
    best, ids = x.values.topk(K)
    return best - x.values.float().logsumexp(-1, keepdim=True), ids


def torch_sample(x: Logits) -> Tensor:
    running = x.values.softmax(-1, dtype=torch.float32).cumsum(-1)
    return (running < x.uniforms[:, None] * running[:, -1:]).sum(-1)


def our_topk(x: Logits) -> Any:
    return mtp_ops.topk_logprobs(x.values, K)


def our_sample(x: Logits, **settings: float) -> Tensor:
    return mtp_ops.sample_targets(x.values, 1.0, uniforms=x.uniforms, **settings)  # type: ignore[arg-type]


def measure_logits(results: timing.Results) -> None:
    typical = functools.partial(our_sample, alpha=0.3, threshold=0.09)
    rows: list[tuple[str, int, Any, list[Any]]] = [
        ("topk_logprobs", 8, our_topk, [torch_topk, torch_topk_first]),
        ("sample_targets", 32, our_sample, [torch_sample]),
        ("sample_targets, typical", 32, typical, []),
    ]
    for name, count, ours, peers in rows:
        torch.compiler.reset()
        copies = [
            Logits(
                (torch.randn(count, VOCABULARY, device="cuda") * LOGIT_SPREAD).bfloat16(),
                torch.rand(count, device="cuda"),
            )
            for _ in range(timing.copies_past_l2(count * VOCABULARY * 2))
        ]
        result, expected = ours(copies[0]), ours(Logits(*(each.cpu() for each in copies[0])))
        if ours is our_topk:
            torch.testing.assert_close(result, expected, check_device=False, rtol=0, atol=1e-4)
        else:  # a draw on the border between two tokens may round either way
            assert (result.cpu() != expected).sum() <= count // 16, name
        read = timing.fastest_read([x.values for x in copies])
        compiled = inductor_contenders(*peers)
        contenders = {"floor": lambda x, read=read: read(x.values), "mtp": ours, **compiled}
        times = timing.each_microseconds(contenders, [(x,) for x in copies])
        row: dict[str, Any] = {"op": name, "rows": count, **times}
        if compiled:
            row["speed-up"] = min(times[peer] for peer in compiled) / times["mtp"]
        results.add(row)


def random_eagle3(model: Any) -> EagleModule:
    target = model.config
    layers, config = target.num_hidden_layers, copy.deepcopy(target)
    config.num_hidden_layers = 1
    aux_layers = (2, layers // 2, layers - 3)
    layout = EagleLayout(config, target.hidden_size, aux_layers, DRAFT_VOCABULARY, has_d2t=True)
    with torch.device("meta"):
        module = EagleModule(layout)
    weights.materialise_drafter(module, weights.Random(), model)
    return module


def measure_steps(results: timing.Results, rows: list[str]) -> None:
    models.allow_low_acceptance()
    model = models.load("llama-3-8b")[0]
    module = random_eagle3(model)
    for row in rows:
        shape, _, nodes = row.rpartition("x")
        chain = int(nodes) == DEPTH + 1
        config = SpeculativeConfig(max_draft_len=DEPTH) if chain else dynamic_tree(int(nodes))
        figures = generate.measure(model, module, shape, {}, config)
        results.add({"nodes": config.num_nodes, **figures})


def measure_acceptance(
    results: timing.Results, checkpoint: str, prompts: int, ks: list[int]
) -> None:
    configs = [SpeculativeConfig(max_draft_len=DEPTH), *(dynamic_tree(32, k) for k in ks)]
    chain = None
    for config in configs:
        replies = tokens_per_step.generate(checkpoint, config, prompts, 128)
        chain = chain or replies
        assert replies.tokens == chain.tokens
        row: dict[str, Any] = {"nodes": config.num_nodes, "k": config.branching}
        for label, loops in (("all", True), ("without loops", False)):
            ratio = replies.per_step(loops) / chain.per_step(loops)
            row |= {label: replies.per_step(loops), f"{label} / chain": ratio}
        results.add(row | {"replies without loops": len(replies.chosen(False))})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3])
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["1x512x32"],
        metavar="BATCHxPROMPTxNODES",
        help=f"of the step; {DEPTH + 1} nodes are a chain",
    )
    parser.add_argument("--checkpoint", help="for acceptance; see `mtp-ops train`")
    parser.add_argument("--prompts", type=timing.positive, default=32, help="for acceptance")
    parser.add_argument("--top-k", nargs="+", type=timing.positive, default=[K], help="likewise")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    parts = arguments.parts
    if "acceptance" in parts and not arguments.checkpoint:
        parser.error("acceptance needs --checkpoint")
    results = timing.Results(arguments.json, needs_gpu=parts != ["acceptance"])
    if "bookkeeping" in parts:
        measure_bookkeeping(results)
    if "logits" in parts:
        measure_logits(results)
    if "step" in parts:
        measure_steps(results, arguments.rows)
    if "acceptance" in parts:
        measure_acceptance(results, arguments.checkpoint, arguments.prompts, arguments.top_k)


if __name__ == "__main__":
    main()
