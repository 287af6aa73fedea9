"""``model.generate_batch(...)`` on the decoder: transformers' arguments in, its results out.

Unlike ``generate``, it reads one ``generation_config`` alone, and drops some logits processors.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import transformers
from packaging.version import Version
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessorList,
)
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from mtp_ops.engine.arguments import CallArguments, PenaltyArguments, SamplingArguments
from mtp_ops.engine.generation import Generation
from mtp_ops.engine.request import Request
from mtp_ops.hf.adapting.adapter import head_width
from mtp_ops.hf.requests.logits_processors import HostProcessors, reads_only_scores
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.runtime import checks

# Some earlier releases return one sequence for each prompt, however many were asked for.
_RETURNS_ALL_SEQUENCES = Version(transformers.__version__).release >= (5, 26)


class BatchCall:
    """Making one raises TypeError or ValueError if the decoder would not do as transformers does.

    The arguments after ``stream`` are those of ``generate_batch``, which ignores unknown keywords.
    """

    def __init__(
        self,
        model: Any,
        stream: Callable[..., Generation],
        /,
        inputs: list[list[int]],
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        *,
        max_new_tokens: int | None = None,
        **_: Any,
    ) -> None:
        self._created = time.perf_counter()
        self._records_timestamps, self._shows_progress = record_timestamps, progress_bar
        if persistent_manager or getattr(model, "_cached_continuous_batching_manager", None):
            raise ValueError("the call makes or uses a persistent manager")
        config = model.generation_config if generation_config is None else generation_config
        batching = continuous_batching_config or getattr(config, "continuous_batching_config", None)
        if not isinstance(batching, ContinuousBatchingConfig):
            batching = ContinuousBatchingConfig()
        limit = config.max_new_tokens if max_new_tokens is None else max_new_tokens
        if limit is None:
            raise ValueError("the call has no max_new_tokens")
        processors = _processors(model, config, batching)
        self._ids = _request_ids(len(inputs), config.num_return_sequences or 1)
        self._prompts = [list(inputs[index]) for index in self._ids.values()]
        given = CallArguments(
            checks.integer("max_new_tokens", limit, 1), config.eos_token_id,
            SamplingArguments(bool(config.do_sample), seed=batching.seed), PenaltyArguments(),
            logprobs=0 if batching.return_logprobs else None,
        )  # fmt: skip

        def give_processors(requests: list[Request]) -> None:
            for request in requests:
                HostProcessors(processors, model.device).give_to(request, head_width(model))

        self._generation = stream(with_full_mask(self._prompts), given, give_processors)

    def run(self) -> dict[str, GenerationOutput]:
        generation, started = self._generation, time.perf_counter()
        result, ends = generation.result, dict[int, float]()
        times: list[list[float]] = [[] for _ in self._ids]
        bar = tqdm(total=len(times), unit="request", disable=not self._shows_progress)

        def note_end(index: int) -> None:
            ends[index] = time.perf_counter()
            bar.update()

        with bar, contextlib.closing(generation):
            for news in generation if self._records_timestamps else ():
                now = time.perf_counter()
                for index, tokens in enumerate(news):
                    times[index] += [now] * len(tokens)
                    if tokens and result.finish_reasons[index]:
                        note_end(index)
            generation.finish(note_end)
        return {
            name: GenerationOutput(
                request_id=name,
                prompt_ids=self._prompts[index],
                generated_tokens=result.tokens[index],
                logprobs=result.logprobs[index] if result.logprobs else [],
                status=RequestStatus.FINISHED,
                created_time=self._created,
                lifespan=(started, ends[index]),
                timestamps=times[index] if self._records_timestamps else None,
            )
            for index, name in enumerate(self._ids)
        }


def _processors(model: Any, config: Any, batching: Any) -> list[Any]:
    """Those that transformers would keep. It shows them no more of the text than the last token."""
    processors = ContinuousBatchingLogitsProcessorList(
        model._get_logits_processor(config, device=model.device),
        drop_unsupported_processors=batching.drop_unsupported_processors,
    ).logits_processor
    for each in processors:
        if not reads_only_scores(each):
            raise ValueError(f"a {type(each).__name__} would see other ids in the decoder")
        if batching.return_logprobs:
            raise ValueError(f"the decoder's log-probabilities precede a {type(each).__name__}")
    return list(processors)


def _request_ids(prompts: int, sequences: int) -> dict[str, int]:
    """Returns the index of each request's prompt, by transformers' names and in its order."""
    if sequences > 1 and not _RETURNS_ALL_SEQUENCES:
        raise ValueError("num_return_sequences needs transformers 5.26 or later")
    endings = [*(f"__child#{child}" for child in range(sequences - 1)), ""]
    return {f"req_{index}{ending}": index for index in range(prompts) for ending in endings}
