"""The LM heads of two pretrained models, with hidden states on text that ships with Python."""

from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
PASSAGE_TOKENS = 128


class RealHead(NamedTuple):
    weight: Tensor
    norm_weight: Tensor | None  # GPT-2 has a LayerNorm, so its states are taken after it
    eps: float
    hidden: Tensor  # on the language reference

    def to(self, device: str, dtype: torch.dtype) -> "RealHead":
        parts: Any = (part.to(device, dtype) if isinstance(part, Tensor) else part for part in self)
        return RealHead(*parts)


@torch.no_grad()
def load(name: str, tokens: int) -> RealHead:
    """In fp32, with at least ``tokens`` hidden states."""
    tokenizer = AutoTokenizer.from_pretrained(MODELS[name])
    model = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    norm = getattr(model.base_model, "norm", None)

    texts = [" ".join(text.split())[:2000] for text in dict.fromkeys(topics.values())]
    ids = tokenizer(texts).input_ids
    passages = [each[:PASSAGE_TOKENS] for each in ids if len(each) >= PASSAGE_TOKENS]
    wanted = -(-tokens // PASSAGE_TOKENS)
    if wanted > len(passages):
        raise ValueError(f"there is text for {len(passages) * PASSAGE_TOKENS} tokens at most")
    seen: list[Tensor] = []
    with (norm or model.lm_head).register_forward_pre_hook(lambda _, args: seen.extend(args)):
        model(torch.tensor(passages[:wanted]), use_cache=False)
    return RealHead(
        model.lm_head.weight.detach(),
        None if norm is None else norm.weight.detach(),
        getattr(model.config, "rms_norm_eps", 0.0),
        seen[0].flatten(0, 1),
    )
