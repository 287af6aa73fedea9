"""What sampling, penalties, log-probabilities and grammars add to a greedy step.

The weights are random, so the model's tokenizer is needed only for the grammars.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import models
import timing
import torch
from generate import time_steps
from transformers import AutoTokenizer

from mtp_ops import SpeculativeConfig, SpeculativeDecoder

PROMPT_TOKENS, ROUNDS = 512, 5
SAMPLED = {"do_sample": True, "temperature": 0.7, "seed": 0}
FILTERED = SAMPLED | {"top_k": 50, "top_p": 0.95}


def records(**properties: Any) -> dict[str, Any]:
    """So many are required that no reply ends while it is timed."""
    record = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "array", "items": record | {"additionalProperties": False}, "minItems": 50}


MODES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": SAMPLED,
    "top-k, top-p": FILTERED,
    "those, a penalty, 5 logprobs": FILTERED | {"repetition_penalty": 1.1, "logprobs": 5},
    # Random weights never leave a string, where nearly every draft is allowed and needs a mask.
    "JSON, in a string": {"json_schema": records(name={"type": "string"})},
    "JSON, structure": {
        "json_schema": records(
            colour={"enum": ["red", "green"]},
            age={"type": "integer", "minimum": 0, "maximum": 120},
            ripe={"type": "boolean"},
        )
    },
}


def check(decoder: SpeculativeDecoder, prompts: list[list[int]], settings: dict[str, Any]) -> None:
    """This also compiles and captures the mode."""
    result = decoder.generate(prompts, 32, **settings)
    if "json_schema" in settings:
        assert all(text.lstrip().startswith("[") for text in result.texts), result.texts
    if result.logprobs:
        ids = torch.tensor([prompts[0] + result.tokens[0]], device="cuda")
        logits = decoder.model(ids, logits_to_keep=33, use_cache=False).logits[0, :-1]
        expected = logits.float().log_softmax(1)[range(32), result.tokens[0]].cpu()
        errors = (torch.tensor(result.logprobs[0]) - expected).abs()
        assert errors.median() < 0.2 * logits.float().std(), errors


def measure(results: timing.Results, decoder: SpeculativeDecoder, batch: int) -> None:
    prompts = torch.randint(decoder.model.config.vocab_size, (batch, PROMPT_TOKENS)).tolist()
    # A grammar needs a stop id. Other modes have none, so that no reply ends early.
    stop = {"eos_token_id": decoder.tokenizer.eos_token_id}
    modes = {name: own | (stop if "json_schema" in own else {}) for name, own in MODES.items()}
    for settings in modes.values():
        check(decoder, prompts, settings)
    steps: dict[str, list[float]] = {name: [] for name in modes}
    for _ in range(1 + ROUNDS):  # The modes take turns, since the card's clock drifts.
        for name, settings in modes.items():
            steps[name].append(time_steps(decoder, prompts, **settings)[1])
    medians = {name: statistics.median(times[1:]) for name, times in steps.items()}
    for name, step in medians.items():
        results.add({"batch": batch, "mode": name, "step": step, "ratio": step / medians["greedy"]})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mimo-7b", help="as for generate.py")
    parser.add_argument("--tokenizer", default="XiaomiMiMo/MiMo-7B-RL", help="a folder or hub name")
    parser.add_argument("--batches", nargs="+", type=timing.positive, default=[1, 32])
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    models.allow_low_acceptance()
    torch.manual_seed(0)
    model, module = models.load(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    for batch in arguments.batches:
        config = SpeculativeConfig(max_draft_len=models.drafts_of(arguments.model))
        decoder = SpeculativeDecoder(
            model, config, mtp_modules=[module],
            tokenizer=tokenizer, max_batch_size=batch, enable_prefix_caching=False,
        )  # fmt: skip
        measure(results, decoder, batch)
        decoder.close()


if __name__ == "__main__":
    main()
