"""Policy-gradient training in one process, with rollouts from the weights that are being trained.

The toy reward is the share of a reply's letters that are "e". The decoder sees each update at its
next call, so nothing is copied or reloaded.
"""

import argparse
from typing import Any

import torch
from torch import Tensor

from mtp_ops import SpeculativeDecoder

PROMPTS = ["The sea is salty because", "To bake bread,", "My favourite tree is", "Last week we"]
# The loss below holds for the model's own distribution, so its generation_config must not alter it.
UNFILTERED: dict[str, Any] = dict(temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1)
CLIP = 0.2


def reward(text: str) -> float:
    return text.count("e") / max(sum(map(str.isalpha, text)), 1)


def logprobs_of(model: torch.nn.Module, prompt: list[int], reply: list[int]) -> Tensor:
    """The same numbers as the decoder's, but with gradients."""
    ids = torch.tensor([prompt + reply], device=next(model.parameters()).device)
    logits = model(ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :].float()
    return logits.log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder or hub name")
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--group", type=int, default=4, help="rollouts for each prompt")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.group < 2 or arguments.max_new_tokens < 1:
        parser.error("--group must be at least 2, and --max-new-tokens at least 1")

    # In 16 bits, such small updates would be rounded away.
    decoder = SpeculativeDecoder.from_pretrained(
        arguments.checkpoint,
        dtype="fp32",
        device=arguments.device,
        compile=arguments.device != "cpu",
    )
    model = decoder.model.requires_grad_()
    optimizer = torch.optim.Adam(model.parameters(), arguments.learning_rate)
    prompts = decoder.tokenizer(PROMPTS).input_ids
    print("update  reward  tokens a step  largest gap in log-probability")
    for update in range(arguments.updates):
        rollouts = decoder.generate(
            prompts, arguments.max_new_tokens, do_sample=True, n=arguments.group, seed=update,
            logprobs=0, **UNFILTERED,
        )  # fmt: skip
        assert rollouts.logprobs is not None
        rewards = torch.tensor([reward(text) for text in rollouts.texts]).view(len(prompts), -1)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten().tolist()

        gap = 0.0
        for index, (reply, sampled) in enumerate(
            zip(rollouts.tokens, rollouts.logprobs, strict=True)
        ):
            current = logprobs_of(model, prompts[index // arguments.group], reply)
            drift = current - current.new_tensor(sampled)
            ratios = drift.exp()
            gains = torch.minimum(
                ratios * advantages[index], ratios.clamp(1 - CLIP, 1 + CLIP) * advantages[index]
            )
            (-gains.mean() / len(advantages)).backward()
            gap = max(gap, drift.abs().max().item())
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"{update:6}  {rewards.mean():6.3f}  {rollouts.stats.tokens_per_step:13.2f}  {gap:.1e}"
        )


if __name__ == "__main__":
    main()
