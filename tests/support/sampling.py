"""Decoders whose drafts often pass, and the text that a seed must give, worked out by hand."""

import torch
import transformers
from checkpoints import checkpoint, load
from engines import Detour, Script

from mtp_ops.ops.sampling.add_gumbel_noise import Noise, add_gumbel_noise, first_counter

TREE = {"eagle_choices": [[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0], [1, 0, 0]]}
SHAPES = {"chain": {}, "tree": TREE}


def steered(device, shape="chain", loader=None, **settings):
    """Returns a decoder, and a function that has it draft the given replies, with some faults."""
    folder, settings = checkpoint("llama"), SHAPES[shape] | settings
    decoder = loader(folder, **settings) if loader else load(folder, device, **settings)
    if shape == "tree":
        return decoder, Detour(decoder).follow
    script = Script(decoder)
    return decoder, lambda prompts, replies: script.follow(prompts, replies, 0.2)


class ByHand:
    """A last processor, which leaves transformers only the token that the seed's noise picks."""

    def __init__(self, seed, stream=0):
        self._counter = first_counter(seed, stream)

    def __call__(self, ids, scores):
        noise = Noise(torch.tensor([self._counter]), torch.ones(1)).after(ids.shape[1])
        token = add_gumbel_noise(scores.cpu(), noise).argmax()
        return torch.full_like(scores, -torch.inf).index_fill(1, token.to(scores.device), 0)


def reference(model, prompt, count, seed=None, logits_processor=(), **settings):
    """transformers' reply. With a seed it is sampled, from the scores of transformers' filters."""

    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        processors = transformers.LogitsProcessorList([*logits_processor, ByHand(seed)])
        return model._sample(input_ids, processors, stopping_criteria, generation_config, **inputs)

    if seed is not None:
        settings = {"do_sample": True, "top_k": 0, "custom_generate": loop} | settings
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count,
        logits_processor=list(logits_processor), **settings,
    )[0, len(prompt) :].tolist()  # fmt: skip


class OpenAiPenalties:
    """The frequency and presence penalties, which transformers lacks."""

    def __init__(self, prompt, frequency=0.0, presence=0.0):
        self._start, self._frequency, self._presence = len(prompt), frequency, presence

    def __call__(self, ids, scores):
        counts = ids[0, self._start :].bincount(minlength=scores.shape[1])
        return scores - self._frequency * counts - self._presence * (counts > 0)
