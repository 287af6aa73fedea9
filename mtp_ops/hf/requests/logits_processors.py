"""Runs transformers' logits processors for a request.

Those at the start of the list become the engine's penalties, and those at its end its filters, as
far as they can. They then run inside the step's graph. The rest run on the host, token by token.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from mtp_ops.engine.request import GREEDY, Penalties, Request, SamplingParams
from mtp_ops.parallel.cpu_group import ALONE, CpuGroup
from mtp_ops.runtime.checksum import checksum

# In the order in which the engine applies them.
_FILTERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_REPETITION, _PREFIXES = "RepetitionPenaltyLogitsProcessor", "PrefixConstrainedLogitsProcessor"
_OF_SCORES_ALONE = {
    *_FILTERS, "TopHLogitsWarper", "TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper",
    "InfNanRemoveLogitsProcessor", "LogitNormalization", "SuppressTokensLogitsProcessor",
}  # fmt: skip
# These keep nothing from one call to the next, and treat each row of a batch alone.
_BY_ROW = {
    *_OF_SCORES_ALONE, _REPETITION, _PREFIXES, "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor", "NoRepeatNGramLogitsProcessor",
    "SequenceBiasLogitsProcessor", "NoBadWordsLogitsProcessor", "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor", "ExponentialDecayLengthPenalty",
    "SuppressTokensAtBeginLogitsProcessor",
}  # fmt: skip


def _kind(processor: object) -> str | None:
    """Returns the name of one of transformers' own classes. A subclass may do anything."""
    name = type(processor).__name__
    return name if type(processor) is getattr(transformers, name, None) else None


def works_by_row(processor: object) -> bool:
    return _kind(processor) in _BY_ROW


def reads_only_scores(processor: object) -> bool:
    return _kind(processor) in _OF_SCORES_ALONE


def for_row(processor: Any, row: int) -> Any:
    """Returns a processor for a batch of that row alone, given one that :func:`works_by_row`."""
    if _kind(processor) == _PREFIXES:
        prompt_index = row // processor._num_beams
        return type(processor)(for_prompt(processor._prefix_allowed_tokens_fn, prompt_index), 1)
    if _kind(processor) == _REPETITION and torch.is_tensor(processor.prompt_ignore_length):
        processor = copy.copy(processor)
        processor.prompt_ignore_length = int(processor.prompt_ignore_length[row])
    return processor


def for_prompt(allowed: Callable[[int, Tensor], list[int]], index: int) -> Callable[..., list[int]]:
    """Has a ``prefix_allowed_tokens_fn`` told the prompt's index, though it is called alone."""
    return lambda _, ids: allowed(index, ids)


@dataclasses.dataclass
class HostProcessors:
    """A request's processor, which calls transformers' on a batch of one."""

    processors: Sequence[Any]
    device: torch.device
    padding: Sequence[int] = ()  # They see this before the prompt.
    twins: CpuGroup = ALONE  # These ranks run the same request, and must pick the same tokens.
    # If given, these get each token's scores [1, V], from before and after the processors.
    logits: list[Tensor] | None = None
    scores: list[Tensor] | None = None

    def __call__(self, text: list[int], scores: Tensor) -> Tensor:
        ids = torch.tensor([[*self.padding, *text]], device=self.device)
        result = scores.to(self.device)
        if self.logits is not None:
            self.logits.append(result.clone())
        with self.twins.sharing_errors():
            for processor in self.processors:
                result = _checked(processor(ids, result), scores.shape, processor)
        if self.twins.size > 1:
            self.twins.agree("processing logits", {"logits_processor's result": checksum([result])})
        if self.scores is not None:
            self.scores.append(result)
        return result.to(scores)

    def give_to(self, request: Request, vocabulary: int) -> None:
        """They take the place of the request's own filters, repetition penalty and least length."""
        own, rest = request.penalties or Penalties(), list(self.processors)
        penalties = Penalties(own.bias, frequency=own.frequency, presence=own.presence)
        records = self.logits is not None or self.scores is not None
        while rest and not records:
            if (more := self._folded(penalties, rest[0], request, vocabulary)) is None:
                break
            penalties, rest = more, rest[1:]
        kinds = [*map(_kind, rest)]
        if _REPETITION in kinds and penalties.repetition == 1 and (own.frequency or own.presence):
            # These two come after the repetition penalty, so they must follow it to the host.
            start = len(self.padding) + request.prompt_length
            rest.insert(kinds.index(_REPETITION) + 1, functools.partial(_by_counts, own, start))
            penalties = penalties._replace(frequency=0.0, presence=0.0)
        if rest and not records and _kind(rest[-1]) == "LogitNormalization":
            rest.pop()
        if request.sampling is not None and request.sampling.temperature:
            plain = GREEDY._replace(temperature=1.0, seed=request.sampling.seed)
            request.sampling = plain if records else _take_filters(rest, plain)
        request.penalties = None if penalties == Penalties() else penalties
        if rest or records:
            request.processor = dataclasses.replace(self, processors=rest)

    def _folded(
        self, penalties: Penalties, processor: Any, request: Request, vocabulary: int
    ) -> Penalties | None:
        """Returns penalties that do the processor's work too, or None if none can."""
        length = len(self.padding) + request.prompt_length
        match _kind(processor):
            case "SequenceBiasLogitsProcessor" | "NoBadWordsLogitsProcessor":
                biases = processor.sequence_bias.items()
                # A finite bias does not commute with the repetition penalty.
                most = torch.inf if penalties.repetition == 1 else -torch.inf
                if all(len(ids) == 1 and ids[0] < vocabulary and b <= most for ids, b in biases):
                    return _with_biases(penalties, {ids[0]: bias for ids, bias in biases})
            case "SuppressTokensLogitsProcessor":
                ids = processor.suppress_tokens.tolist()
                return _with_biases(penalties, dict.fromkeys(ids, -torch.inf))
            case "SuppressTokensAtBeginLogitsProcessor" if processor.begin_index == length:
                ids = processor.begin_suppress_tokens.tolist()
                return penalties._replace(first_ids=(*penalties.first_ids, *ids))
            case "RepetitionPenaltyLogitsProcessor" if penalties.repetition == 1:
                ignored = processor.prompt_ignore_length or 0
                if ignored <= len(self.padding):
                    seen = tuple(set(self.padding[ignored:]))
                    return penalties._replace(repetition=processor.penalty, padding_ids=seen)
            case "MinLengthLogitsProcessor":
                return _with_least(penalties, processor, processor.min_length - length)
            case "MinNewTokensLengthLogitsProcessor":
                least = processor.prompt_length_to_skip + processor.min_new_tokens
                return _with_least(penalties, processor, least - length)
        return None


def _by_counts(penalties: Penalties, start: int, ids: Tensor, scores: Tensor) -> Tensor:
    counts = ids[0, start:].bincount(minlength=scores.shape[1])
    return scores - penalties.frequency * counts - penalties.presence * (counts > 0)


def _checked(result: object, shape: torch.Size, processor: object) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(
            f"a logits processor must return scores of shape {list(shape)}, but {processor!r} "
            f"returned {got}"
        )
    return result


def _with_biases(penalties: Penalties, biases: dict[int, float]) -> Penalties:
    sums = dict(penalties.bias)
    sums |= {int(token): sums.get(token, 0.0) + bias for token, bias in biases.items()}
    return penalties._replace(bias=tuple(sums.items()))


def _with_least(penalties: Penalties, processor: Any, new_tokens: int) -> Penalties | None:
    ids = tuple(processor.eos_token_id.flatten().tolist())
    if new_tokens <= 0:
        return penalties
    if penalties.early_ids not in ((), ids):
        return None
    return penalties._replace(
        min_new_tokens=max(new_tokens, penalties.min_new_tokens), early_ids=ids
    )


def _take_filters(processors: list[Any], sampling: SamplingParams) -> SamplingParams:
    """Removes the filters at the end of the list, and returns the same as settings."""
    for kind, name in reversed(_FILTERS.items()):
        if processors and _kind(last := processors[-1]) == kind:
            keeps_one = getattr(last, "min_tokens_to_keep", 1) == 1
            if keeps_one and getattr(last, "filter_value", -torch.inf) == -torch.inf:
                sampling = sampling._replace(**{name: getattr(processors.pop(), name)})
    # With a top_p of 0, transformers keeps the best token alone.
    return sampling if sampling.top_p else GREEDY
