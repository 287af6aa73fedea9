"""Greedy tokens a step of a head from examples/train_mtp_head.py, on topics it has not seen.

This counts and does not time, so it needs no GPU.
"""

import argparse
import runpy
from pathlib import Path

import torch
from looping import is_looping
from timing import positive
from transformers import AutoTokenizer

from mtp_ops import SpeculativeConfig, SpeculativeDecoder

PROMPTS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chat_prompts.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--drafts", type=positive, default=3)
    parser.add_argument("--prompts", type=positive, default=len(PROMPTS["HELD_OUT"]))
    parser.add_argument("--max-new-tokens", type=positive, default=128)
    arguments = parser.parse_args()
    config = SpeculativeConfig(max_draft_len=arguments.drafts)
    decoder = SpeculativeDecoder.from_pretrained(
        arguments.checkpoint, config, torch.float32, compile=False
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.checkpoint)
    prompts = [PROMPTS["encode"](tokenizer, t) for t in PROMPTS["HELD_OUT"][: arguments.prompts]]

    generation = decoder.stream(prompts, arguments.max_new_tokens)
    next(generation)  # the prompts' own tokens
    steps = [0] * len(prompts)
    for new_tokens in generation:
        steps = [count + bool(new) for count, new in zip(steps, new_tokens, strict=True)]
    replies = list(zip(generation.result.tokens, steps, strict=True))
    kept = [(tokens, count) for tokens, count in replies if not is_looping(tokens)]
    for label, chosen in (("all replies", replies), ("without looping replies", kept)):
        tokens, count = sum(len(t) - 1 for t, _ in chosen), sum(count for _, count in chosen)
        print(f"{label}: {len(chosen)}, {tokens} tokens, {tokens / max(count, 1):.3f} a step")
    rates = generation.result.stats.acceptance_by_position
    print("accepted by position, all replies:", ", ".join(f"{rate:.1%}" for rate in rates))


if __name__ == "__main__":
    main()
