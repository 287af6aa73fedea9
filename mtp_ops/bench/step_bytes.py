"""Counts the bytes that a decoding step has to read. The time to read them is its floor."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from mtp_ops.bench.workload import Batch
from mtp_ops.cache.state_cache import StateCache
from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.decoder import SpeculativeDecoder
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.layers.attention_metadata import BLOCK_SIZE
from mtp_ops.layers.quantization.linear import PackedModule
from mtp_ops.ops.screening.screened_argmax import BITS


class StepBytes(NamedTuple):
    """The means over the steps."""

    weights: float
    caches: float
    draft_heads: float  # This is the part of the weights that a draft screen stands in for.

    def total(self, draft_screen: str | None = None) -> float:
        return self.weights + self.caches - spared(self.draft_heads, draft_screen)


def spared(head_bytes: float, screen: str | None) -> float:
    """Returns the bytes of a 16-bit head that the screen leaves unread."""
    return head_bytes * (1 - BITS[screen] / 16) if screen else 0


def own_weights(part: nn.Module) -> list[Tensor]:
    """Returns them as they are stored, without those of the part's children."""
    records = [part.records] if isinstance(part, PackedModule) else []
    return [*part.parameters(recurse=False), *records]


def bytes_in_a_step(
    model: Any,
    modules: Sequence[Drafter],
    config: SpeculativeConfig,
    batches: Iterable[Batch],
    batch_size: int,
) -> StepBytes:
    """Generates the batches uncompiled, and watches what their steps use.

    A weight counts once for each pass through it, and an expert only where a token chooses it.
    """
    decoder = SpeculativeDecoder(
        model, config, mtp_modules=modules, compile=False, enable_prefix_caching=False,
        max_batch_size=batch_size,
    )  # fmt: skip
    in_steps: collections.Counter[Tensor] = collections.Counter()
    steps, caches = 0, 0.0
    with (
        contextlib.closing(decoder),
        _counting([model.get_decoder(), model.lm_head, *modules]) as reads,
    ):
        own = decoder._engine().runner.model
        for batch in batches:
            stream = decoder.stream(with_full_mask(batch.prompts), batch.lengths, [])
            next(stream)
            reads.clear()  # The prefill is no step.
            if not all(stream.result.tokens):
                raise ValueError("the free memory cannot hold a whole batch's cache at once")
            result, checked = stream.result, 0
            for news in stream:
                contexts = [
                    len(prompt) + len(reply) - len(new)
                    for prompt, reply, new in zip(batch.prompts, result.tokens, news, strict=True)
                    if new
                ]
                depth = (result.stats.checked_drafts - checked) // len(contexts)
                passes, checked = len(own.proposer.work(depth).layers), result.stats.checked_drafts
                for tokens in contexts:
                    # A recurrent state is read and written.
                    caches += _bytes_in_view(own.cache, tokens) + 2 * own.cache.slot_bytes
                    caches += passes * _bytes_in_view(own.proposer.cache, tokens)
                steps += 1
            in_steps.update(reads)
    if not steps:
        raise ValueError("no reply has a second token, so there is no step to count")
    heads = {weight for module in own.proposer.modules for weight in module.head_weights}
    verifying = sum(weight.nbytes for weight in heads.intersection(own.target.head_weights))
    drafting = sum(in_steps[weight] for weight in heads) / steps - verifying
    return StepBytes(in_steps.total() / steps, caches / steps, drafting)


def _bytes_in_view(cache: StateCache, tokens: int) -> float:
    """Keys and values count once, even if other layers or an assistant read them too."""
    passed = sum(size * max(tokens - window, 0) for window, size in cache.page_bytes.items())
    return (tokens * cache.block_bytes - passed) / BLOCK_SIZE


@contextlib.contextmanager
def _counting(roots: Iterable[nn.Module]) -> Iterator[collections.Counter[Tensor]]:
    """Gives a counter, to which each call of a part adds the bytes that it reads of its weights."""
    reads: collections.Counter[Tensor] = collections.Counter()

    def count(part: nn.Module, inputs: tuple[Any, ...]) -> None:
        reads.update({weight: weight.nbytes for weight in own_weights(part)})

    def count_chosen(experts: Any, inputs: tuple[Any, ...]) -> None:
        """Their op reads quantised stacks without calling them."""
        weights = [weight for part in experts.modules() for weight in own_weights(part)]
        chosen = len(inputs[1].unique())
        reads.update({weight: weight.nbytes * chosen // experts.num_experts for weight in weights})

    named = [pair for root in roots for pair in root.named_modules()]
    routed = {part for name, part in named if name.endswith(".experts")}
    dense = {part for _, part in named if own_weights(part) and not _is_slight(part)}
    dense -= {part for experts in routed for part in experts.modules()}
    with contextlib.ExitStack() as hooks:
        for part in dense | routed:
            hook = count_chosen if part in routed else count
            hooks.enter_context(part.register_forward_pre_hook(hook))
        yield reads


def _is_slight(part: nn.Module) -> bool:
    """Few rows of an embedding are read. A recurrent layer's convolution and decays are tiny."""
    return isinstance(part, nn.Embedding | nn.Conv1d) or hasattr(part, "conv1d")
