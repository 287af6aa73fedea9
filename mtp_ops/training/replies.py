"""Has the model write the texts that its drafter learns from."""

import itertools
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from mtp_ops.hf.decoder import SpeculativeDecoder
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.runtime.sizes import ceil_div
from mtp_ops.training.settings import TrainingSettings
from mtp_ops.training.workspace import Workspace

# Greedy replies repeat themselves, and so teach less.
_SAMPLING: dict[str, Any] = {"temperature": 0.6, "top_k": 8, "top_p": 1.0, "min_p": 0.0}
# A round is what an interruption can lose. It should still fill the device's batch.
_ROUND_PROMPTS = {"cpu": 128, "cuda": 2048}
_SHORTEST_REPLY = 2  # The first token comes from the prompt, so only later ones are drafted.


class Text(NamedTuple):
    tokens: list[int]
    prompt_length: int

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length


def write_replies(
    decoder: SpeculativeDecoder,
    prompts: list[list[int]],
    settings: TrainingSettings,
    workspace: Workspace,
) -> list[Text]:
    """Goes round the prompts until the replies have the settings' ``written_tokens``."""
    texts: list[Text] = []
    turns, most = itertools.cycle(prompts), _ROUND_PROMPTS[decoder.model.device.type]
    asked = written = 0
    with tqdm(total=settings.written_tokens, desc="Writing replies", unit="token") as bar:
        for number in itertools.count():
            name, lacking = f"replies-{number}.json", settings.written_tokens - written
            if lacking <= 0:
                break
            stored = workspace.read_json(name)
            # Short replies take more prompts, so each round is sized by those before it.
            usual = written // asked if written >= asked > 0 else settings.reply_tokens
            count = min(ceil_div(lacking, usual), most) if stored is None else len(stored)
            batch = list(itertools.islice(turns, count))
            if stored is None:
                stored = _replies(decoder, batch, settings, asked, bar)
                workspace.write_json(name, stored)
            new = [Text(p + r, len(p)) for p, r in zip(batch, stored, strict=True)]
            texts += [text for text in new if text.reply_length >= _SHORTEST_REPLY]
            asked, written = asked + count, sum(text.reply_length for text in texts)
            bar.update(min(written, settings.written_tokens) - bar.n)
            if not texts and asked >= len(prompts):
                raise ValueError("the model ends each reply at once, so there is nothing to learn")
    return texts


def _replies(
    decoder: SpeculativeDecoder,
    prompts: list[list[int]],
    settings: TrainingSettings,
    first: int,
    bar: tqdm,
) -> list[list[int]]:
    seeds = [(settings.seed << 32) + first + index for index in range(len(prompts))]
    stream = decoder.stream(
        with_full_mask(prompts), settings.reply_tokens, do_sample=True, seed=seeds, **_SAMPLING
    )
    for news in stream:
        bar.update(min(sum(map(len, news)), settings.written_tokens - bar.n))
    return stream.result.tokens
