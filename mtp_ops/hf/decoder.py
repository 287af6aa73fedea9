"""The public decoder."""

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.engine.arguments import (
    CallArguments,
    PenaltyArguments,
    SamplingArguments,
    listed,
    make_requests,
    match_requests,
)
from mtp_ops.engine.engine import Engine
from mtp_ops.engine.generation import Generation
from mtp_ops.engine.outputs import GenerationResult, Statistics
from mtp_ops.engine.request import Request
from mtp_ops.engine.settings import EngineSettings
from mtp_ops.hf import arguments
from mtp_ops.hf.adapting import adapter
from mtp_ops.hf.checkpoints import loading, saving
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.drafters.choice import settled
from mtp_ops.hf.engine_keeper import EngineKeeper
from mtp_ops.hf.families import text_config
from mtp_ops.hf.guards import model_checks, peft_models
from mtp_ops.hf.integration import custom_generate
from mtp_ops.hf.requests import padding
from mtp_ops.hf.requests.generation_config import ConfiguredProcessors, with_defaults
from mtp_ops.hf.requests.grammar import as_schema
from mtp_ops.hf.requests.text import TextCodec
from mtp_ops.hf.requests.thinking import with_think_ids
from mtp_ops.hf.sharding import Mode, Sharding, identity
from mtp_ops.parallel.cpu_group import ALONE, cpu_group_of
from mtp_ops.parallel.groups import Ranks, device_for, group_of
from mtp_ops.runtime import checks

_PROGRESS_DELAY_SECONDS = 2
Chat = Sequence[Mapping[str, Any]]
# Strings, chats and rows of ids without padding; one string or chat; or a tokenizer's output.
Prompts = Sequence[str | Chat | Sequence[int]] | str | Chat | Mapping[str, Any]


class SpeculativeDecoder:
    """Batched speculative generation for a transformers model.

    Without ``mtp_modules``, the drafter is read from ``config.speculative_model`` or else from the
    model's own checkpoint. With no ``config``, a checkpoint that has none drafts by n-gram lookup.
    ``compile_options`` go to the ``mtp`` backend. With ``compile=False``
    nothing is compiled or captured. The model, which may lie in a peft wrapper, is not changed.
    The ``tokenizer`` is by default the one in the model's folder.

    All calls and streams, from any threads, share one running batch of up to ``max_batch_size``
    requests, and one cache of up to ``max_cache_tokens``.
    """

    last_stats: Statistics | None  # of the latest generation, however it was called

    def __init__(
        self,
        model: PreTrainedModel,
        config: SpeculativeConfig | None = None,
        *,
        mtp_modules: Sequence[Drafter] | None = None,
        tokenizer: Any = None,
        compile: bool = True,
        compile_options: Mapping[str, Any] | None = None,
        prefill_chunk_size: int | None = None,
        max_batch_size: int | None = None,
        max_cache_tokens: int | None = None,
        enable_prefix_caching: bool = True,
    ) -> None:
        self._wrapper, model = model, peft_models.unwrap(model)
        self._sharding = Sharding.of(model)
        self._cpu_group = cpu_group_of(self._sharding.group)
        # These ranks run the same requests.
        self._twins = self._cpu_group if self._sharding.mode is Mode.TENSOR_PARALLEL else ALONE
        with self._cpu_group.sharing_errors():
            config = arguments.check_config(config)
            peft_models.check(self._wrapper)
            model_checks.check_model(model)
            self._sharding.check_config(config)
            self._text = TextCodec(loading.folder_opener(model), tokenizer)
            config = with_think_ids(
                config, text_config(model).vocab_size, self._text.find_tokenizer
            )
            options = arguments.check_options(compile, compile_options)
            settings = EngineSettings.checked(
                prefill_chunk_size, max_batch_size, max_cache_tokens, enable_prefix_caching
            )
            if mtp_modules is None:
                mtp_modules = loading.load_drafter(model, config, self._text.find_tokenizer)
            config = settled(config, mtp_modules, model)
            self._sharding.check_drafter(mtp_modules)
        if self._cpu_group.size > 1:
            own = {"compile": compile, **dataclasses.asdict(settings)}
            own |= {f"the compile option {k}": v for k, v in (options or {}).items()}
            own |= _shared_settings(config) | identity.as_loaded(model, mtp_modules)
            self._cpu_group.agree("making a decoder", own)
        self._model, self._config = model, config
        self._engines = EngineKeeper(self._wrapper, mtp_modules, config, settings, options)
        self.last_stats = None
        self._lock = threading.RLock()
        # Ranks must send their messages in one order, so there the calls take turns.
        self._call_lock = self._lock if self._cpu_group.size > 1 else contextlib.nullcontext()

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        config: SpeculativeConfig | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
        compile: bool = True,
        *,
        device_mesh: Ranks | None = None,
        load_format: str = "auto",
        quantization: str | None = None,
        **options: Any,
    ) -> "SpeculativeDecoder":
        """From safetensors, with no remote code. By default in the stored dtype, on a GPU if any.

        ``load_format="dummy"`` reads only config.json and makes random weights, for timing.
        A quantised checkpoint stays quantised, unless ``quantization="none"`` expands it to floats.
        ``"fp8"`` or ``"int4"`` quantises a checkpoint of floats, which changes the text.

        ``options`` are the constructor's, or the hub's ``revision``, ``subfolder``, ``token``,
        ``cache_dir`` and ``local_files_only``. With a ``device_mesh``, all of its ranks must call
        this. They run tensor-parallel, or data-parallel if the config has ``enable_attention_dp``.
        Those share any routed experts out between them. Each reads only its part of the files.
        """
        group = None if device_mesh is None else group_of(device_mesh)
        cpu_group = cpu_group_of(group)
        hub_options = {name: options.pop(name) for name in loading.HUB_OPTIONS if name in options}
        with cpu_group.sharing_errors():
            arguments.check_loading(name_or_folder, options)
            arguments.check_load_format(load_format)
            arguments.check_quantization(quantization)
            dtype = arguments.check_dtype(dtype)
            config = arguments.check_config(config)
        cpu_group.agree(
            "loading a model", _shared_settings(config) | {"quantization": quantization}
        )
        with cpu_group.sharing_errors():
            folder = Folder(name_or_folder, hub_options)
            # The model would not remember a subfolder, a token or a cache.
            text = TextCodec(
                loading.opener_of(folder.source, hub_options), options.get("tokenizer")
            )
            config = with_think_ids(config, folder.config.vocab_size, text.find_tokenizer)
            model, modules = loading.load(
                folder, config, dtype, device_for(device_mesh, device), group, load_format,
                quantization,
            )  # fmt: skip
        cpu_group.exchange("finishing the load", None)
        decoder = cls(model, config, mtp_modules=modules, compile=compile, **options)
        decoder._text = text
        return decoder

    @property
    def model(self) -> PreTrainedModel:
        return self._model

    @property
    def tokenizer(self) -> Any:
        return self._text.tokenizer

    @property
    def config(self) -> SpeculativeConfig:
        return self._config

    @property
    def mtp_modules(self) -> tuple[Drafter, ...]:
        return self._engines.modules

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int | Sequence[int] | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        do_sample: bool = False,
        *,
        progress: bool | None = None,
        **settings: Any,
    ) -> GenerationResult:
        """Runs :meth:`stream`, which names the ``settings``, to its end.

        ``progress`` shows a bar of the finished prompts. By default a batch gets one on a terminal,
        once it has taken a few seconds.
        """
        with self._call_lock:
            with self._cpu_group.sharing_errors():
                is_asked = progress is not None and checks.flag("progress", progress)
                arguments.check_names("generate", settings, self.stream)
            generation = self.stream(prompts, max_new_tokens, eos_token_id, do_sample, **settings)
            total = generation.unfinished
            if not is_asked and not (progress is None and total > 1 and _has_terminal()):
                return generation.finish()
            delay = 0 if is_asked else _PROGRESS_DELAY_SECONDS
            with tqdm(total=total, desc="Generating", unit="prompt", delay=delay) as bar:
                return generation.finish(lambda _: bar.update())

    def stream(
        self,
        prompts: Prompts,
        max_new_tokens: int | Sequence[int] | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        do_sample: bool = False,
        *,
        temperature: float | Sequence[float] | None = None,
        top_k: int | Sequence[int] | None = None,
        top_p: float | Sequence[float] | None = None,
        min_p: float | Sequence[float] | None = None,
        seed: int | Sequence[int | None] | None = None,
        n: int = 1,
        repetition_penalty: float | Sequence[float] | None = None,
        frequency_penalty: float | Sequence[float] | None = None,
        presence_penalty: float | Sequence[float] | None = None,
        min_new_tokens: int | Sequence[int] | None = None,
        logit_bias: Mapping[int, float] | Sequence[Mapping[int, float] | None] | None = None,
        suppress_tokens: Sequence[int] | None = None,
        bad_words_ids: Sequence[Sequence[int]] | None = None,
        no_repeat_ngram_size: int | None = None,
        prefix_allowed_tokens_fn: Callable[[int, Tensor], list[int]] | None = None,
        logits_processor: Sequence[Any] | None = None,
        json_schema: Any = None,
        regex: str | Sequence[str | None] | None = None,
        stop_strings: str | Sequence[str] | None = None,
        logprobs: int | None = None,
        record_trees: bool = False,
    ) -> Generation:
        """An iterator over steps. Each item has a list of new ids for each reply, maybe empty.

        Prompts are strings, chats or lists of ids without padding, or a tokenizer's output with its
        mask. Each gets ``n`` replies. A setting that is None comes from the model's
        ``generation_config``. Most take one value, or one for each prompt; a single ``seed`` gives
        each reply a stream of its own. docs/decoder.md has them all.
        With ``record_trees``, the result keeps what each step checked and accepted.
        """
        given = CallArguments(
            max_new_tokens, eos_token_id,
            SamplingArguments(do_sample, temperature, top_k, top_p, min_p, seed, n),
            PenaltyArguments(
                repetition_penalty, frequency_penalty, presence_penalty, min_new_tokens, logit_bias
            ),
            None, logprobs, stop_strings, json_schema, regex, record_trees,
        )  # fmt: skip
        with self._cpu_group.sharing_errors():
            given = with_defaults(given, config := self._wrapper.generation_config)
            processors = ConfiguredProcessors(
                self._model, config, logits_processor, prefix_allowed_tokens_fn, self._twins,
                suppress_tokens=suppress_tokens, bad_words_ids=bad_words_ids,
                no_repeat_ngram_size=no_repeat_ngram_size,
                # As in transformers, min_new_tokens takes the place of min_length.
                min_length=None if given.penalties.min_new_tokens is None else 0,
            )  # fmt: skip
        return self._stream(prompts, given, processors)

    def _stream(
        self, prompts: Prompts, given: CallArguments, complete: Callable[[list[Request]], None]
    ) -> Generation:
        """All entry points come here. ``complete`` adds what is their own to the requests."""
        with self._lock:
            engine = self._engine()
            with self._cpu_group.sharing_errors():
                vocabulary = len(self._model.get_input_embeddings().weight)
                rows, tokenized = self._text.encoded(padding.unpadded(prompts))
                requests = make_requests(rows, given, vocabulary)
                stop_rule = self._text.stop_rule(given.stop_strings)
                for request in requests:
                    request.stop_rule = stop_rule
                self._text.give_grammars(requests, given, adapter.head_width(self._model))
                complete(requests)
                if not padding.has_mask(prompts):
                    as_ids = [each for each in requests if each.prompt_index not in tokenized]
                    padding.refuse_padding(as_ids, self._model)
                arguments.check_requests(requests, self._model, self._config)
                engine.check_fits(requests)
                record = checks.flag("record_trees", given.record_trees)
            if self._sharding.mode is Mode.TENSOR_PARALLEL:
                schemas = listed(given.json_schema)
                schemas = [*map(as_schema, schemas if isinstance(schemas, list) else [schemas])]
                strings = stop_rule and stop_rule.strings
                given = given._replace(stop_strings=strings, json_schema=schemas)
                match_requests(requests, given, self._cpu_group)
            else:
                self._cpu_group.exchange("starting a generation", None)  # Another may have failed.
            detokenizers = [self._text.detokenizer_after(request.tokens) for request in requests]
            generation = Generation(
                engine, requests, record, given.logprobs is not None, self._call_lock, detokenizers
            )
        self.last_stats = generation.result.stats
        return generation

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: Any,
        seed: int | Sequence[int | None] | None = None,
        stop_strings: str | Sequence[str] | None = None,
        frequency_penalty: float | Sequence[float] | None = None,
        presence_penalty: float | Sequence[float] | None = None,
        logit_bias: Mapping[int, float] | Sequence[Mapping[int, float] | None] | None = None,
        json_schema: Any = None,
        regex: str | Sequence[str | None] | None = None,
        **model_kwargs: Any,
    ) -> Any:
        """What ``model.generate(..., custom_generate=decoder)`` calls.

        transformers passes on the keywords that are named here. It could not apply ``stop_strings``
        itself, since it drops its ``tokenizer`` on this route.
        """
        if model is not self._model:
            raise ValueError("this decoder belongs to another model; call decoder.model.generate")
        given = CallArguments(
            None, None, SamplingArguments(bool(generation_config.do_sample), seed=seed),
            PenaltyArguments(None, frequency_penalty, presence_penalty, None, logit_bias),
            json_schema=json_schema, regex=regex,
        )  # fmt: skip
        with self._call_lock:
            with self._cpu_group.sharing_errors():
                if rule := self._text.stop_rule(stop_strings):
                    stopping_criteria = [*stopping_criteria, rule.criteria_copy()]
            self.last_stats = None
            return custom_generate.run(
                model, self._stream, input_ids, logits_processor, stopping_criteria,
                generation_config, given, model_kwargs, self._cpu_group, self._twins,
            )  # fmt: skip

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model and this decoder's drafter, for :meth:`from_pretrained` to load."""
        with self._lock:
            saving.save_checkpoint(self._model, self.mtp_modules, folder)

    def close(self) -> None:
        """Frees the caches and CUDA graphs for good. ``model`` can still be used."""
        with self._lock:
            self._engines.close()

    def _engine(self) -> Engine:
        return self._engines.current()


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _shared_settings(config: SpeculativeConfig) -> dict[str, Any]:
    """Each machine may keep the drafter in another folder."""
    return config.to_dict() | {"speculative_model": config.speculative_model and "given"}
