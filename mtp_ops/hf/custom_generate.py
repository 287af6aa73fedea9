"""``model.generate(..., custom_generate=decoder)``: transformers' settings in, its results out."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from mtp_ops.engine.arguments import SamplingArguments
from mtp_ops.engine.generation import Generation
from mtp_ops.engine.outputs import GenerationResult
from mtp_ops.engine.request import PromptImages
from mtp_ops.hf import images
from mtp_ops.parallel.cpu_group import CpuGroup

# In the order in which the op applies them.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
}
# Each table has settings with the value that turns them off, besides None and an empty list.
_SEARCHES: dict[str, Any] = {
    "num_beams": 1,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
}
_ASSISTANTS: dict[str, Any] = {"prompt_lookup_num_tokens": None, "assistant_early_exit": None}
_OUTPUTS = dict.fromkeys(
    ("output_scores", "output_logits", "output_attentions", "output_hidden_states"), False
)
# transformers makes logits processors of these.
_PROCESSORS: dict[str, Any] = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "sequence_bias": None,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "remove_invalid_values": False,
    "watermarking_config": None,
}
_SAMPLING_PROCESSORS: dict[str, Any] = {
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
# transformers applies these around a custom_generate, or passes enough to judge them by.
_AROUND: dict[str, Any] = {"min_new_tokens": 0, "token_healing": False}
# Processors that do nothing with some settings, and the test for those.
_IS_NEUTRAL: dict[str, Callable[[Any], bool]] = {
    "LogitNormalization": lambda _: True,
    "MinPLogitsWarper": lambda warper: warper.min_p == 0,
    "RepetitionPenaltyLogitsProcessor": lambda processor: processor.penalty == 1,
    "SequenceBiasLogitsProcessor": lambda processor: not any(processor.sequence_bias.values()),
    "ExponentialDecayLengthPenalty": lambda processor: processor.regulation_factor == 1,
    "SuppressTokensLogitsProcessor": lambda processor: not len(processor.suppress_tokens),
    "SuppressTokensAtBeginLogitsProcessor": lambda each: not len(each.begin_suppress_tokens),
}
_MIN_LENGTH_PROCESSORS = ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor")
_CACHE_KEYWORDS = ("cache", "past_key_values")
# After 5.17, generate swaps the inputs below for this dict of their encodings, which may be empty.
_ENCODED = "mm_encoder_outputs"
_ENCODER_INPUTS = {"image": "pixel_values", "video": "pixel_values_videos"}
_KNOWN_INPUTS = (
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    "mm_token_type_ids",  # A processor adds these to text too, and only images make them matter.
    _ENCODED,
    *_CACHE_KEYWORDS,
)


def _refuse(what: str, remedy: str = "") -> ValueError:
    return ValueError(f"SpeculativeDecoder does not support {what}{remedy}")


def _turned_on(config: Any, off_values: dict[str, Any]) -> dict[str, Any]:
    values = {name: getattr(config, name, None) for name in off_values}
    return {
        name: value
        for name, value in values.items()
        if (len(value) if isinstance(value, Sized) else value not in (None, off_values[name]))
    }


def _refuse_turned_on(config: Any, off_values: dict[str, Any]) -> None:
    for name, value in _turned_on(config, off_values).items():
        raise _refuse(f"{name}={value!r}", f"; pass {name}={off_values[name]!r}")


def _searches(config: Any) -> dict[str, Any]:
    """Contrastive search needs several candidates, and transformers' default is 50."""
    return _SEARCHES if config.top_k in (0, 1) else _SEARCHES | {"penalty_alpha": 0}


def refuse_unapplied(config: Any) -> None:
    """Raises ValueError if a model's own settings would part its greedy text from the decoder's."""
    found = _turned_on(config, _searches(config) | _PROCESSORS | _AROUND)
    if (config.min_length or 0) > 1:  # it counts the prompt, which has at least one token
        found["min_length"] = config.min_length
    if found:
        listed = ", ".join(f"{name}={value!r}" for name, value in found.items())
        remedy = " and ".join(f"decoder.model.generation_config.{name} = None" for name in found)
        raise ValueError(
            f"the model's generation_config has {listed}, which the decoder does not apply; to "
            f"generate without that, set {remedy}"
        )


def _sampling_settings(config: Any, processors: list[Any], length: int) -> dict[str, Any]:
    _refuse_turned_on(config, (_SEARCHES if config.do_sample else _searches(config)) | _ASSISTANTS)
    if config.return_dict_in_generate:
        _refuse_turned_on(config, _OUTPUTS)
    settings: dict[str, Any] = {}
    remaining = list(_WARPERS)
    for processor in processors:
        kind = type(processor).__name__
        built_in = type(processor) is getattr(transformers, kind, None)
        if built_in and kind in _MIN_LENGTH_PROCESSORS:
            if getattr(processor, "min_length", 0) > length or getattr(
                processor, "min_new_tokens", 0
            ):
                raise _refuse(
                    "min_new_tokens or min_length", "; eos_token_id=None turns stopping off"
                )
        elif built_in and kind in remaining and _is_plain(processor):
            remaining = remaining[remaining.index(kind) + 1 :]
            settings[_WARPERS[kind]] = getattr(processor, _WARPERS[kind])
        elif not (built_in and kind in _IS_NEUTRAL and _IS_NEUTRAL[kind](processor)):
            _refuse_turned_on(config, _PROCESSORS)
            _refuse_turned_on(config, _SAMPLING_PROCESSORS if config.do_sample else {})
            raise _refuse(f"{kind}, from logits_processor or prefix_allowed_tokens_fn")
    # With a top_p of 0, transformers keeps the best token alone.
    return {"do_sample": True, **settings} if config.do_sample and settings.get("top_p", 1) else {}


def _is_plain(warper: Any) -> bool:
    keeps_one = getattr(warper, "min_tokens_to_keep", 1) == 1
    return keeps_one and getattr(warper, "filter_value", -torch.inf) == -torch.inf


def _prompts(
    model: Any, input_ids: Tensor, inputs: dict[str, Any]
) -> tuple[dict[str, list[list[int]]], list[PromptImages]]:
    """Drops the padding. The mask then says that a pad id which is left belongs to the text."""
    encoded = (inputs.get(_ENCODED) or {}).items()
    inputs = inputs | {_ENCODER_INPUTS.get(kind, kind): v for kind, v in encoded if v is not None}
    known = (*_KNOWN_INPUTS, *(images.INPUTS if hasattr(model, "get_image_features") else ()))
    for name, value in sorted(inputs.items(), key=lambda item: item[0]):
        if name not in known and value is not None and value is not False:
            raise _refuse(f"the model input {name}")
        if name in _CACHE_KEYWORDS and value is not None and value.get_seq_length() > 0:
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
    if images.has_images(inputs):
        own_images = images.images_by_prompt(model, input_ids, real, inputs)
    elif positions is not None and ((positions.to(real.device) != real.cumsum(1) - 1) & real).any():
        raise _refuse("position_ids that do not count from 0")
    rows = [row[keep].tolist() for row, keep in zip(input_ids.cpu(), real.cpu(), strict=True)]
    return {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}, own_images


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


def run(
    model: Any,
    stream: Callable[..., Generation],
    input_ids: Tensor,
    processors: list[Any],
    criteria: list[Any],
    config: Any,
    seed: object,
    inputs: dict[str, Any],
    cpu_group: CpuGroup,
) -> Any:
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
            sampling = _sampling_settings(config, processors, length)
        stops = [c for c in criteria if type(c) is transformers.EosTokenCriteria]
        limits = [c for c in criteria if type(c) is transformers.MaxLengthCriteria]
        others = transformers.StoppingCriteriaList(c for c in criteria if c not in stops + limits)
        stop_ids = [token for c in stops for token in c.eos_token_id.flatten().tolist()]
        generation = stream(
            prompts,
            max_new_tokens=max(
                min([c.max_length for c in limits] or [config.max_length]) - length, 1
            ),
            eos_token_id=stop_ids,
            sampling=SamplingArguments(seed=seed, **sampling),
            images=own_images,
        )
        padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        with contextlib.closing(generation):
            steps = generation if others or streamer is not None else [generation.finish()]
            columns = _columns(steps, generation.result, padding)
            if others:
                # Ranks must drop the same rows, which the caller's own criteria may not see to.
                agree = cpu_group.size == 1 or all(
                    type(each) is transformers.StopStringCriteria for each in others
                )
                stop_row = generation.stop if agree and stop_ids else lambda _: None
                columns = _until_stopped(columns, input_ids, others, stop_ids, padding, stop_row)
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
    return GenerateDecoderOnlyOutput(sequences=sequences) if wrap else sequences


def _until_stopped(
    columns: Iterator[list[int]],
    sequences: Tensor,
    criteria: Any,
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
        verdicts = zip(stopped, criteria(sequences, None).tolist(), column, strict=True)
        stopped = [before or now or token in stop_ids for before, now, token in verdicts]
        if all(stopped):
            return
        for row in itertools.compress(range(len(stopped)), stopped):
            stop_row(row)
