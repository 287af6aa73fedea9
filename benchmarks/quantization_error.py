"""Measures how far ``quantization`` moves a pretrained model's predictions and greedy replies.

The text is the language reference that ships with Python. Every model computes in fp32, from the
weights that it has in bf16, so that the figures show the rounding of the weights alone.
"""

import argparse
import itertools
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from real_heads import MODELS
from torch import Tensor, nn

import mtp_ops
from mtp_ops.layers.quantization.linear import QuantizedLinear
from mtp_ops.ops.quantized.quantize import METHODS

PASSAGE_TOKENS = 256
SUBJECTS = [
    "the water cycle", "binary search", "inflation", "the French Revolution", "photosynthesis",
    "black holes", "sourdough bread", "the rules of chess",
]  # fmt: skip
QUESTIONS = [
    "Explain {} to a child.", "Write a short poem about {}.", "List three facts about {}.",
    "Why should I learn about {}?",
]  # fmt: skip


class Outputs(NamedTuple):
    perplexity: float
    top_tokens: Tensor
    replies: list[list[int]]


def load(name: str, method: str | None, device: str) -> tuple[Any, Any]:
    """Returns the model and its tokenizer. Packed weights are expanded once, for a CPU's sake."""
    decoder = mtp_ops.SpeculativeDecoder.from_pretrained(
        name, mtp_ops.SpeculativeConfig(max_draft_len=0), torch.bfloat16, device, compile=False,
        quantization=method,
    )  # fmt: skip
    for path, layer in list(decoder.model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            floats = nn.Linear(layer.in_features, layer.out_features, device="meta")
            floats.weight = nn.Parameter(layer.packed.dequantize(torch.bfloat16))
            floats.bias = layer.bias
            decoder.model.set_submodule(path, floats)
    return decoder.model.float(), decoder.tokenizer


@torch.no_grad()
def run(model: Any, tokenizer: Any, passages: int, new_tokens: int) -> Outputs:
    texts = [" ".join(text.split())[:4000] for text in dict.fromkeys(topics.values())]
    rows = [ids[:PASSAGE_TOKENS] for ids in tokenizer(texts).input_ids]
    losses, top_tokens = [], []
    for row in [row for row in rows if len(row) == PASSAGE_TOKENS][:passages]:
        ids = torch.tensor(row, device=model.device)
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        losses.append(F.cross_entropy(logits, ids[1:]))
        top_tokens.append(logits.argmax(-1))

    pairs = itertools.product(QUESTIONS, SUBJECTS)
    chats = [[{"role": "user", "content": text.format(subject)}] for text, subject in pairs]
    decoder = mtp_ops.SpeculativeDecoder(
        model, mtp_ops.SpeculativeConfig(max_draft_len=0), tokenizer=tokenizer, compile=False
    )
    replies = decoder.generate(chats, new_tokens, progress=False).tokens
    return Outputs(float(torch.stack(losses).mean().exp()), torch.cat(top_tokens), replies)


def shared_start(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["smollm2"])
    parser.add_argument("--passages", type=int, default=24, help=f"of {PASSAGE_TOKENS} tokens")
    parser.add_argument("--new-tokens", type=int, default=64, help="the most in a reply")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    outputs = {
        method or "bf16": run(
            *load(arguments.model, method, arguments.device),
            arguments.passages,
            arguments.new_tokens,
        )
        for method in (None, *METHODS)
    }
    base = outputs["bf16"]
    print(f"{arguments.model}: {len(base.top_tokens)} positions and {len(base.replies)} replies\n")
    print("| Weights | Perplexity | Same top token | Identical replies | Mean shared tokens |")
    print("|---|---:|---:|---:|---:|")
    for name, own in outputs.items():
        pairs = list(zip(own.replies, base.replies, strict=True))
        print(
            f"| {name} | {own.perplexity:.2f} "
            f"| {(own.top_tokens == base.top_tokens).float().mean():.1%} "
            f"| {sum(first == second for first, second in pairs)} "
            f"| {sum(itertools.starmap(shared_start, pairs)) / len(pairs):.1f} |"
        )


if __name__ == "__main__":
    main()
