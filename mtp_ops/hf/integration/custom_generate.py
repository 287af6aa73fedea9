"""``model.generate(..., custom_generate=decoder)``: transformers' settings in, its results out."""

import contextlib
import contextvars
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from mtp_ops.engine.arguments import CallArguments
from mtp_ops.engine.generation import Generation
from mtp_ops.engine.outputs import GenerationResult
from mtp_ops.engine.request import PromptImages, Request
from mtp_ops.hf.adapting.adapter import head_width
from mtp_ops.hf.integration import whole_batch
from mtp_ops.hf.requests import images
from mtp_ops.hf.requests.generation_config import searches, turned_on
from mtp_ops.hf.requests.logits_processors import HostProcessors, for_row, works_by_row
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.parallel.cpu_group import CpuGroup
from mtp_ops.runtime import caller

# Both have settings with the value that turns them off.
_ASSISTANTS: dict[str, Any] = {"prompt_lookup_num_tokens": None, "assistant_early_exit": None}
_OUTPUTS = dict.fromkeys(("output_attentions", "output_hidden_states"), False)
CACHE_KEYWORDS = ("cache", "past_key_values")
# After 5.17, generate swaps the inputs below for this dict of their encodings, which may be empty.
_ENCODED = "mm_encoder_outputs"
_ENCODER_INPUTS = {"image": "pixel_values", "video": "pixel_values_videos"}
_KNOWN_INPUTS = (
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    *images.TYPE_IDS,  # A processor adds these to text too, and only images make them matter.
    _ENCODED,
    *CACHE_KEYWORDS,
)
_on_start = contextvars.ContextVar[Callable[[], None]]("on_start", default=lambda: None)


@contextlib.contextmanager
def telling_start(on_start: Callable[[], None]) -> Iterator[None]:
    """Calls ``on_start`` once a call can no longer be refused, and before any token is made."""
    token = _on_start.set(on_start)
    try:
        yield
    finally:
        _on_start.reset(token)


def _refuse(what: str, remedy: str = "") -> ValueError:
    return ValueError(f"SpeculativeDecoder does not support {what}{remedy}")


def _check_settings(config: Any) -> None:
    off_values = searches(config, config.do_sample) | _ASSISTANTS
    off_values |= _OUTPUTS if config.return_dict_in_generate else {}
    for name, value in turned_on(config, off_values).items():
        raise _refuse(f"{name}={value!r}", f"; pass {name}={off_values[name]!r}")


def _refuse_own_settings(given: CallArguments, beside: str, remedy: str) -> None:
    """Those that transformers lacks act in the engine, before any processor sees the logits."""
    own = given.penalties._asdict() | {"json_schema": given.json_schema, "regex": given.regex}
    for name in (name for name, value in own.items() if value is not None):
        raise _refuse(f"{name} beside {beside}", remedy)


def _needs_whole_batch(
    processors: list[Any], rows: int, given: CallArguments, cpu_group: CpuGroup
) -> bool:
    names = [type(each).__name__ for each in processors if not works_by_row(each)]
    if rows == 1 or not names:
        return False
    what, remedy = f"a {names[0]} on a batch", "; pass one prompt, or call decoder.generate"
    if cpu_group.size > 1:
        raise _refuse(f"{what} with several ranks", remedy)
    _refuse_own_settings(given, what, remedy)
    caller.warn(
        f"This call runs on transformers' own loop, and so slowly, because a {names[0]} may need "
        f"all rows at once. decoder.generate gives each prompt its own, and keeps the drafts."
    )
    return True


def _prompts(
    model: Any, input_ids: Tensor, inputs: dict[str, Any]
) -> tuple[dict[str, list[list[int]]], list[PromptImages]]:
    """Drops the padding. The mask then says that a pad id which is left belongs to the text."""
    encoded = (inputs.get(_ENCODED) or {}).items()
    inputs = inputs | {_ENCODER_INPUTS.get(kind, kind): v for kind, v in encoded if v is not None}
    known = (*_KNOWN_INPUTS, *images.inputs_of(model))
    for name, value in sorted(inputs.items(), key=lambda item: item[0]):
        is_off = value is None or (value is False and name.startswith("output_"))
        if name not in known and not is_off:
            raise _refuse(f"the model input {name}")
        if name in CACHE_KEYWORDS and value is not None and value.get_seq_length() > 0:
            raise _refuse(f"a filled {name}", "; pass the whole prompt instead")
    mask = inputs.get("attention_mask")
    real = (
        torch.ones_like(input_ids, dtype=torch.bool)
        if mask is None
        else mask.to(input_ids.device) != 0
    )
    if real.shape != input_ids.shape or (real[:, :-1] & ~real[:, 1:]).any():
        raise _refuse(
            "an attention_mask with gaps or right padding",
            "; set padding_side='left', and pass an attention_mask if a prompt has the pad id",
        )
    positions, own_images = inputs.get("position_ids"), []
    images.check_types(inputs)
    if images.has_images(inputs):
        own_images = images.images_by_prompt(model, input_ids, real, inputs)
    elif positions is not None and ((positions.to(real.device) != real.cumsum(1) - 1) & real).any():
        raise _refuse("position_ids that do not count from 0")
    rows = [row[keep].tolist() for row, keep in zip(input_ids.cpu(), real.cpu(), strict=True)]
    return with_full_mask(rows), own_images


def _dropped_arguments() -> dict[str, Any]:
    """``generate`` does not pass these on, though it has already begun to use the streamer."""
    code = inspect.unwrap(transformers.GenerationMixin.generate).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    variables = {} if frame is None else frame.f_locals
    return {name: variables.get(name) for name in ("streamer", "assistant_model")}


def _columns(
    steps: Iterable[object], result: GenerationResult, padding: int
) -> Iterator[list[int]]:
    """Yields a token of every row at a time, as soon as the steps have given it to the slowest."""
    column, rows = 0, result.tokens
    for _ in steps:
        going = [
            len(row)
            for row, reason in zip(rows, result.finish_reasons, strict=True)
            if reason != "stop"
        ]
        while column < (min(going) if going else max(map(len, rows))):
            yield [row[column] if column < len(row) else padding for row in rows]
            column += 1


class _Rows:
    """Gives each row's request its images and processors, and collects any scores and logits."""

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        processors: list[Any],
        config: Any,
        own_images: list[PromptImages],
        twins: CpuGroup,
    ) -> None:
        self._input_ids, self._processors, self._images = input_ids, processors, own_images
        self._twins, self._vocabulary = twins, head_width(model)
        wants = {"scores": config.output_scores, "logits": config.output_logits}
        names = [name for name in wants if wants[name] and config.return_dict_in_generate]
        self.columns: dict[str, tuple[Tensor, ...]] = dict.fromkeys(names, ())
        self._kept: list[dict[str, Any]] = [{name: [] for name in names} for _ in input_ids]

    def __call__(self, requests: list[Request]) -> None:
        for request, own_images in zip(requests, self._images, strict=False):
            request.images = own_images
        for request, ids, kept in zip(requests, self._input_ids.tolist(), self._kept, strict=True):
            processors = [for_row(each, request.index) for each in self._processors]
            padding = ids[: -request.prompt_length]
            host = HostProcessors(processors, self._input_ids.device, padding, self._twins, **kept)
            host.give_to(request, self._vocabulary)

    def noting(self, columns: Iterator[list[int]]) -> Iterator[list[int]]:
        """Adds to ``columns`` as the tokens pass. A row that has ended gets zeros."""
        for place, column in enumerate(columns):
            for name in self.columns:
                ended = self._input_ids.new_zeros(1, self._vocabulary, dtype=torch.float32)
                rows = (kept[name] for kept in self._kept)
                stacked = torch.cat([row[place] if place < len(row) else ended for row in rows])
                self.columns[name] += (stacked,)
                for kept in self._kept:
                    if place < len(kept[name]):
                        kept[name][place] = None  # Or the result would take twice its memory.
            yield column


def run(
    model: Any,
    stream: Callable[..., Generation],
    input_ids: Tensor,
    processors: list[Any],
    criteria: list[Any],
    config: Any,
    given: CallArguments,
    inputs: dict[str, Any],
    cpu_group: CpuGroup,
    twins: CpuGroup,
) -> Any:
    """``given`` has the settings that are ours. ``twins`` are the ranks with the same requests."""
    dropped = _dropped_arguments()
    streamer = dropped["streamer"]
    try:
        length = input_ids.shape[1]
        # transformers appends int64 tokens, which widens the prompt's ids.
        input_ids = input_ids.to(torch.promote_types(input_ids.dtype, torch.int64))
        with cpu_group.sharing_errors():
            if dropped["assistant_model"] is not None:
                raise _refuse("assistant_model", "; the decoder has its own drafter")
            prompts, own_images = _prompts(model, input_ids, inputs)
            _check_settings(config)
            is_whole = _needs_whole_batch(processors, len(input_ids), given, cpu_group)
            rows = _Rows(model, input_ids, processors, config, own_images, twins)
            if "logits" in rows.columns:
                _refuse_own_settings(given, "output_logits", "; use decoder.generate's logprobs")
        if is_whole:
            _on_start.get()()
            paddings = [length - len(row) for row in prompts["input_ids"]]
            result = whole_batch.generate(
                model, input_ids, paddings, processors, criteria, config, given.sampling.seed,
                streamer=streamer, **inputs,
            )  # fmt: skip
            streamer = None  # That loop has ended it.
            return result
        stops = [c for c in criteria if type(c) is transformers.EosTokenCriteria]
        limits = [c for c in criteria if type(c) is transformers.MaxLengthCriteria]
        others = transformers.StoppingCriteriaList(c for c in criteria if c not in stops + limits)
        stop_ids = [token for c in stops for token in c.eos_token_id.flatten().tolist()]
        limit = max(min([c.max_length for c in limits] or [config.max_length]) - length, 1)
        given = given._replace(max_new_tokens=limit, eos_token_id=stop_ids)
        generation = stream(prompts, given, rows)
        padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        with contextlib.closing(generation):
            _on_start.get()()
            steps = generation if others or streamer is not None else [generation.finish()]
            columns = rows.noting(_columns(steps, generation.result, padding))
            if others:
                # Ranks must drop the same rows, which the caller's own criteria may not see to.
                agree = cpu_group.size == 1 or all(
                    type(each) is transformers.StopStringCriteria for each in others
                )
                stop_row = generation.stop if agree and stop_ids else lambda _: None

                def judge(sequences: Tensor) -> list[bool]:
                    return list(others(sequences, rows.columns.get("scores")).tolist())

                columns = _until_stopped(columns, input_ids, judge, stop_ids, padding, stop_row)
            kept = []
            for column in columns:
                kept.append(column)
                if streamer is not None:
                    streamer.put(torch.tensor(column, device="cpu"))
    finally:
        if streamer is not None:
            streamer.end()  # after an error too, or a reader in another thread would wait for ever
    sequences = torch.cat([input_ids, input_ids.new_tensor(kept).T], 1)
    wrap = config.return_dict_in_generate
    return GenerateDecoderOnlyOutput(sequences=sequences, **rows.columns) if wrap else sequences


def _until_stopped(
    columns: Iterator[list[int]],
    sequences: Tensor,
    judge: Callable[[Tensor], list[bool]],
    stop_ids: list[int],
    padding: int,
    stop_row: Callable[[int], None],
) -> Iterator[list[int]]:
    """Applies the caller's stopping criteria token by token, as transformers does."""
    stopped = [False] * len(sequences)
    for column in columns:
        # transformers pads a stopped row only if there is a stop id.
        column = [
            padding if done and stop_ids else t for t, done in zip(column, stopped, strict=True)
        ]
        yield column
        sequences = torch.cat([sequences, sequences.new_tensor(column)[:, None]], 1)
        verdicts = zip(stopped, judge(sequences), column, strict=True)
        stopped = [before or now or token in stop_ids for before, now, token in verdicts]
        if all(stopped):
            return
        for row in itertools.compress(range(len(stopped)), stopped):
            stop_row(row)
