"""The public decoder."""

import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp_ops.decoding.config import SpeculativeConfig
from mtp_ops.decoding.engine import Engine
from mtp_ops.decoding.job import Job, Sampling
from mtp_ops.decoding.loop import Generation
from mtp_ops.decoding.results import GenerationResult, Statistics
from mtp_ops.hf import adapter, arguments, custom_generate, loading, sharding
from mtp_ops.hf.adapter import DrafterModule
from mtp_ops.hf.families import sliding_window
from mtp_ops.hf.fingerprint import Fingerprint
from mtp_ops.hf.prompts import unpadded
from mtp_ops.hf.sharding import Mode, Sharding
from mtp_ops.ops import _checks
from mtp_ops.parallel.groups import Ranks, group_of
from mtp_ops.parallel.peers import peers_of

DEFAULT_PREFILL_CHUNK = 2048


class SpeculativeDecoder:
    """Batched speculative generation for a transformers model, with an MTP or EAGLE drafter.

    Without ``mtp_modules``, they are read from ``config.speculative_model`` or else from the
    model's own checkpoint. ``compile_options`` go to the ``mtp`` backend. With ``compile=False``
    nothing is compiled or captured. The model is not changed, and works as before on its own.
    """

    last_stats: Statistics | None  # of the latest generation, however it was called

    def __init__(
        self,
        model: PreTrainedModel,
        config: SpeculativeConfig | None = None,
        *,
        mtp_modules: Sequence[DrafterModule] | None = None,
        compile: bool = True,
        compile_options: Mapping[str, Any] | None = None,
        prefill_chunk_size: int = DEFAULT_PREFILL_CHUNK,
    ) -> None:
        self._sharding = Sharding.of(model)
        self._peers = peers_of(self._sharding.group)
        with self._peers.sharing_errors():
            config = arguments.check_config(config)
            adapter.check_model(model)
            self._sharding.check_config(config)
            arguments.check_markers(config, model.config.vocab_size)
            self._options = arguments.check_options(compile, compile_options)
            self._prefill_chunk = _checks.integer("prefill_chunk_size", prefill_chunk_size, least=1)
            if mtp_modules is None:
                mtp_modules = _load_drafter(model, config)
            arguments.check_drafter(mtp_modules, model, config)
        if self._peers.count > 1:
            own = {"compile": compile, "prefill_chunk_size": self._prefill_chunk}
            own |= {f"the compile option {k}": v for k, v in (self._options or {}).items()}
            own |= _shared_settings(config) | sharding.identity(model, mtp_modules)
            self._peers.agree("making a decoder", own)
        custom_generate.warn_of_unapplied(model.generation_config)
        self._model, self._config, self._mtp_modules = model, config, tuple(mtp_modules)
        self.last_stats = None
        self._lock = threading.RLock()
        self._built: tuple[Fingerprint, Engine] | None = None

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
        **options: Any,
    ) -> "SpeculativeDecoder":
        """From safetensors, with no remote code. By default in the stored dtype, on a GPU if any.

        ``options`` are the constructor's, or the hub's ``revision``, ``subfolder``, ``token``,
        ``cache_dir`` and ``local_files_only``. With a ``device_mesh``, all of its ranks must call
        this. They run tensor-parallel, or data-parallel if the config has ``enable_attention_dp``.
        """
        group = None if device_mesh is None else group_of(device_mesh)
        peers = peers_of(group)
        hub_options = {name: options.pop(name) for name in loading.HUB_OPTIONS if name in options}
        with peers.sharing_errors():
            arguments.check_loading(name_or_folder, options)
            dtype = arguments.check_dtype(dtype)
            config = arguments.check_config(config)
        peers.agree("loading a model", _shared_settings(config))
        if device is None:
            usual = "cuda" if torch.cuda.is_available() else "cpu"
            device = getattr(device_mesh, "device_type", usual)
        with peers.sharing_errors():
            model, modules = loading.load(
                os.path.expanduser(name_or_folder), config, dtype, torch.device(device),
                hub_options, Sharding.asked_for(config, group),
            )  # fmt: skip
        peers.exchange("finishing the load", None)
        return cls(model, config, mtp_modules=modules, compile=compile, **options)

    @property
    def model(self) -> PreTrainedModel:
        return self._model

    @property
    def config(self) -> SpeculativeConfig:
        return self._config

    @property
    def mtp_modules(self) -> tuple[DrafterModule, ...]:
        return self._mtp_modules

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | Sequence[int] = 64,
        eos_token_id: int | Sequence[int] | None = None,
        do_sample: bool = False,
        *,
        temperature: float | Sequence[float] = 1.0,
        top_k: int | Sequence[int] = 0,
        top_p: float | Sequence[float] = 1.0,
        seed: int | Sequence[int | None] | None = None,
        record_trees: bool = False,
    ) -> GenerationResult:
        """Runs :meth:`stream` to its end. Calls from several threads take turns."""
        with self._lock:
            generation = self.stream(
                prompts, max_new_tokens, eos_token_id, do_sample, temperature=temperature,
                top_k=top_k, top_p=top_p, seed=seed, record_trees=record_trees,
            )  # fmt: skip
            for _ in generation:
                pass
        return generation.result

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | Sequence[int] = 64,
        eos_token_id: int | Sequence[int] | None = None,
        do_sample: bool = False,
        *,
        temperature: float | Sequence[float] = 1.0,
        top_k: int | Sequence[int] = 0,
        top_p: float | Sequence[float] = 1.0,
        seed: int | Sequence[int | None] | None = None,
        record_trees: bool = False,
    ) -> Generation:
        """An iterator over steps. Each item has a list of new ids for each prompt, maybe empty.

        Prompts are lists of ids, without padding. ``eos_token_id`` defaults to the model's, and
        ``[]`` means none. Other settings take one value, or one for each prompt; a single ``seed``
        gives each prompt a stream of its own. A later generation ends an unfinished stream.
        With ``record_trees``, the result keeps what each step checked and accepted.
        """
        if eos_token_id is None:
            eos_token_id = self._model.generation_config.eos_token_id
        stop_ids = [] if eos_token_id is None else eos_token_id
        with self._lock:
            if self._peers.count > 1:
                self._follow_changes_together()
            with self._peers.sharing_errors():
                engine = self._engine()
                vocabulary = engine.passes.target.vocabulary
                job = Job.checked(unpadded(prompts), max_new_tokens, stop_ids, vocabulary)
                arguments.check_window(job, sliding_window(self._model.config))
                if _checks.flag("do_sample", do_sample):
                    sampling = Sampling.checked(len(job.prompts), temperature, top_k, top_p, seed)
                    job = dataclasses.replace(job, sampling=sampling)
                else:
                    arguments.check_unused(
                        temperature=(temperature, 1), top_k=(top_k, 0), top_p=(top_p, 1)
                    )
                record = _checks.flag("record_trees", record_trees)
            if self._sharding.mode is Mode.TENSOR_PARALLEL:
                job = job.matched(self._peers, seed)
            generation = Generation(engine, job, self._prefill_chunk, record)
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
        **model_kwargs: Any,
    ) -> Any:
        """What ``model.generate(..., custom_generate=decoder)`` calls."""
        if model is not self._model:
            raise ValueError("this decoder belongs to another model; call decoder.model.generate")
        with self._lock:
            return custom_generate.run(
                self.stream, input_ids, logits_processor, stopping_criteria, generation_config,
                seed, model_kwargs, self._peers,
            )  # fmt: skip

    def _follow_changes_together(self) -> None:
        """Ranks must send the same kind of message, and capture their graphs at the same steps."""
        stage, heads = "starting a generation", sharding.heads_of(self._model, self._mtp_modules)
        altered = [not sharding.picks_from_keys(head) for head in heads]
        self._peers.agree(stage, {"whether each LM head has a hook or a wrapper": altered})
        [changed] = self._peers.most(stage, self._built is None or not self._built[0].still_holds())
        if changed:
            self._built = None

    def _engine(self) -> Engine:
        """Built again if the model has changed, since it holds copies of layers, and graphs."""
        if self._built is None or not self._built[0].still_holds():
            self._built = None
            model = self._model
            adapter.check_model(model)
            if Sharding.of(model) != self._sharding:
                raise ValueError("the model's sharded lm_head may be wrapped, but not replaced")
            for module in self._mtp_modules:
                # Not always the dtype: that would round the router's fp32 bias.
                differs = next(module.parameters()).dtype != model.dtype
                module.to(model.device, model.dtype if differs else None)
            engine = Engine(
                *adapter.adapt(model, self._mtp_modules),
                self._config,
                self._options,
                self._lock,
            )
            self._built = Fingerprint(model, self._mtp_modules), engine
        return self._built[1]


def _shared_settings(config: SpeculativeConfig) -> dict[str, Any]:
    """Each machine may keep the drafter in another folder."""
    return config.to_dict() | {"speculative_model": config.speculative_model and "given"}


def _load_drafter(model: PreTrainedModel, config: SpeculativeConfig) -> Sequence[DrafterModule]:
    revision = {"revision": getattr(model.config, "_commit_hash", None)}
    source = loading.DrafterSource(model.config, model.name_or_path, config, revision)
    source.warn_if_for_another(model)
    return source.load(model)
