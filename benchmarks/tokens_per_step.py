"""Greedy tokens a step of a head from examples/train_mtp_head.py, on topics it has not seen.

This counts and does not time, so it needs no GPU.
"""

import argparse
import runpy
from pathlib import Path
from typing import NamedTuple

import torch
from looping import is_looping
from timing import positive
from transformers import AutoTokenizer

from mtp_ops import SpeculativeConfig, SpeculativeDecoder, Statistics

PROMPTS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chat_prompts.py"))


class Replies(NamedTuple):
    tokens: list[list[int]]
    steps: list[int]
    stats: Statistics

    def chosen(self, with_loops: bool) -> list[int]:
        return [i for i, tokens in enumerate(self.tokens) if with_loops or not is_looping(tokens)]

    def per_step(self, with_loops: bool) -> float:
        chosen = self.chosen(with_loops)
        tokens = sum(len(self.tokens[i]) - 1 for i in chosen)
        return tokens / max(sum(self.steps[i] for i in chosen), 1)


def generate(checkpoint: str, config: SpeculativeConfig, count: int, length: int) -> Replies:
    decoder = SpeculativeDecoder.from_pretrained(checkpoint, config, torch.float32, compile=False)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    prompts = [PROMPTS["encode"](tokenizer, text) for text in PROMPTS["HELD_OUT"][:count]]
    result = decoder.generate(prompts, length, record_trees=True)
    return Replies(result.tokens, [len(steps) for steps in result.trees], result.stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--drafts", type=positive, default=3)
    parser.add_argument("--prompts", type=positive, default=len(PROMPTS["HELD_OUT"]))
    parser.add_argument("--max-new-tokens", type=positive, default=128)
    arguments = parser.parse_args()
    config = SpeculativeConfig(max_draft_len=arguments.drafts)
    replies = generate(arguments.checkpoint, config, arguments.prompts, arguments.max_new_tokens)
    for label, loops in (("all replies", True), ("without looping replies", False)):
        print(f"{label}: {len(replies.chosen(loops))}, {replies.per_step(loops):.3f} a step")
    rates = replies.stats.acceptance_by_position
    print("accepted by position, all replies:", ", ".join(f"{rate:.1%}" for rate in rates))


if __name__ == "__main__":
    main()
