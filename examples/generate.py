"""Streams a reply with drafts, and compares it with transformers' own generation."""

import argparse
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from edit_prompts import EDITS
from transformers import TextStreamer

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.requests.prompt_files import encode


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder or hub name")
    parser.add_argument("--prompt", default="What makes volcanoes interesting?")
    parser.add_argument(
        "--edit", action="store_const", dest="prompt", const=EDITS[0], help="a built-in edit task"
    )
    parser.add_argument("--drafts", type=int, help="a fixed depth; default: adaptive")
    parser.add_argument("--speculative-model", help="a drafter, or a small model")
    parser.add_argument("--eagle-choices", help="a static tree, such as '[[0], [0, 0], [1]]'")
    parser.add_argument("--use-dynamic-tree", action="store_true")
    parser.add_argument("--dynamic-tree-max-topk", type=int, help="its children for each node")
    parser.add_argument("--max-total-draft-tokens", type=int, help="its nodes, without the root")
    parser.add_argument(
        "--show-tree", type=int, nargs="?", const=1, metavar="STEP", help="print that step's tree"
    )
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU"
    )
    arguments = parser.parse_args()
    if arguments.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be positive, got {arguments.max_new_tokens}")
    if arguments.show_tree is not None and arguments.show_tree < 1:
        parser.error(f"--show-tree counts steps from 1, got {arguments.show_tree}")
    try:
        arguments.config = SpeculativeConfig(
            decoding_type="Auto",
            max_draft_len=arguments.drafts,
            speculative_model=arguments.speculative_model,
            eagle_choices=arguments.eagle_choices,
            use_dynamic_tree=arguments.use_dynamic_tree,
            dynamic_tree_max_topK=arguments.dynamic_tree_max_topk,
            max_total_draft_tokens=arguments.max_total_draft_tokens,
        )
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    return arguments


def timed(generate: Callable[[], Any], prompt_length: int) -> tuple[list[int], float]:
    """The new tokens, and how many came in a second."""
    start = time.perf_counter()
    tokens = generate()[0, prompt_length:].tolist()
    return tokens, len(tokens) / (time.perf_counter() - start)


def show_tree(generation: Any, tokenizer: Any, step: int) -> None:
    for _ in itertools.islice(generation, 1 + step):  # the first token comes from the prompt
        pass
    [trees] = generation.result.trees
    if not trees:
        return print("\nThe reply ended before its first step, so there is no tree.")
    print(f"\nStep {len(trees)}, with a star on the accepted path:")
    print(trees[-1].format(lambda token: repr(tokenizer.decode([token]))))


def main() -> None:
    arguments = parse_arguments()
    on_cpu = arguments.device == "cpu"
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mtp_ops").setLevel(logging.INFO)  # It says which drafter was chosen.
    try:
        decoder = SpeculativeDecoder.from_pretrained(
            arguments.checkpoint,
            config=arguments.config,
            dtype=torch.float32 if on_cpu else None,
            device=arguments.device,
            compile=not on_cpu if arguments.compile is None else arguments.compile,
            enable_prefix_caching=False,  # Both timed runs should read the prompt.
        )
        tokenizer = decoder.tokenizer
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {arguments.checkpoint}: {error}") from None
    prompt = encode(tokenizer, arguments.prompt)
    ids = torch.tensor([prompt], device=decoder.model.device)

    def generate(**settings: Any) -> Any:
        return decoder.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            **{"max_new_tokens": arguments.max_new_tokens, **settings},
        )

    print(f"> {arguments.prompt}\n")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    generate(custom_generate=decoder, streamer=streamer)  # which also compiles and captures
    ours, our_speed = timed(lambda: generate(custom_generate=decoder), len(prompt))
    generate(max_new_tokens=2)
    plain, plain_speed = timed(generate, len(prompt))

    stats = decoder.last_stats
    assert stats is not None
    rates = ", ".join(f"{rate:.0%}" for rate in stats.acceptance_by_position) or "none"
    print(f"\n{'':<18}{'tokens a step':>14}{'tokens/s':>10}")
    print(f"{'plain generate':<18}{1:>14.2f}{plain_speed:>10.1f}")
    print(f"{'with drafts':<18}{stats.tokens_per_step:>14.2f}{our_speed:>10.1f}")
    print(f"That is {our_speed / plain_speed:.2f} times the speed.")
    print(f"Drafts checked in a step: {stats.drafts_per_step:.1f}. Accepted, by position: {rates}")
    if ours == plain:
        print(f"Both gave the same {len(ours)} tokens.")
    else:
        shared = next(
            i for i, pair in enumerate(zip(ours, plain, strict=False)) if len(set(pair)) > 1
        )
        print(f"They part after {shared} tokens; in 16 bits, a near tie can fall either way.")
    if arguments.show_tree:
        generation = decoder.stream([prompt], arguments.max_new_tokens, record_trees=True)
        show_tree(generation, tokenizer, arguments.show_tree)


if __name__ == "__main__":
    main()
