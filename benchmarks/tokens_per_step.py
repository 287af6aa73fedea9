"""Greedy tokens a step of drafters from `mtp-ops train`, and of n-grams, on unseen prompts.

This counts and does not time, so it needs no GPU.
"""

import argparse
import runpy
from pathlib import Path
from typing import NamedTuple

import torch
from looping import is_looping
from timing import positive

from mtp_ops import SpeculativeConfig, SpeculativeDecoder, Statistics
from mtp_ops.hf.requests.prompt_files import encode
from mtp_ops.training.prompts import HELD_OUT

TASKS = {
    "chat": HELD_OUT,
    "edits": runpy.run_path(str(Path(__file__).parents[1] / "examples/edit_prompts.py"))["EDITS"],
}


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


def generate(
    checkpoint: str, config: SpeculativeConfig, count: int, length: int, task: str = "chat"
) -> Replies:
    decoder = SpeculativeDecoder.from_pretrained(checkpoint, config, torch.float32, compile=False)
    prompts = [encode(decoder.tokenizer, text) for text in TASKS[task][:count]]
    result = decoder.generate(prompts, length, record_trees=True)
    return Replies(result.tokens, [len(steps) for steps in result.trees], result.stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--drafts", type=positive, default=7)
    parser.add_argument("--prompts", type=positive, default=16)
    parser.add_argument("--max-new-tokens", type=positive, default=128)
    arguments = parser.parse_args()
    drafters = [(name, name, "MTP") for name in arguments.checkpoints]
    print("| Drafter | Task | Tokens a step | Replies that do not loop | Accepted, by position |")
    print("|---|---|---|---|---|")
    for label, checkpoint, kind in [*drafters, ("n-grams", arguments.checkpoints[0], "NGram")]:
        config = SpeculativeConfig(decoding_type=kind, max_draft_len=arguments.drafts)
        for task in TASKS:
            replies = generate(
                checkpoint, config, arguments.prompts, arguments.max_new_tokens, task
            )
            rates = ", ".join(f"{rate:.0%}" for rate in replies.stats.acceptance_by_position)
            plain = f"{replies.per_step(False):.2f} over {len(replies.chosen(False))}"
            print(
                f"| {label} | {task} | {replies.per_step(True):.2f} | {plain} | {rates} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
