"""Builds a decoder's engine, and builds it again whenever the model has changed."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from mtp_ops.config.speculative import AUTO_SCREEN, SpeculativeConfig
from mtp_ops.engine import auto_screen
from mtp_ops.engine.engine import Engine
from mtp_ops.engine.settings import EngineSettings, has_room_to_prefill
from mtp_ops.hf.adapting import adapter
from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.guards import model_checks, peft_models
from mtp_ops.hf.guards.fingerprint import Fingerprint
from mtp_ops.hf.sharding import Sharding, identity
from mtp_ops.hf.sharding.expert_parallel import check_no_copied_experts
from mtp_ops.parallel.cpu_group import cpu_group_of
from mtp_ops.runtime.compiling import warn_uncompiled
from mtp_ops.spec_decode.proposers.choice import choose_proposer

_STAGE = "starting a generation"


class EngineKeeper:
    """``wrapper`` is the model, or a peft model around it. ``options`` are the backend's."""

    def __init__(
        self,
        wrapper: Any,
        modules: Sequence[Drafter],
        config: SpeculativeConfig,
        settings: EngineSettings,
        options: dict[str, Any] | None,
    ) -> None:
        self._wrapper, self._model = wrapper, peft_models.unwrap(wrapper)
        self.modules = tuple(modules)  # These follow the model's dtype and device.
        # Compiled code reads the length, so it has to be a plain number.
        config = dataclasses.replace(
            config, max_draft_len=int(config.max_draft_len), adaptive_draft_len=config.adapts
        )
        self._config, self.settings, self._options = config, settings, options
        self._sharding = Sharding.of(self._model)
        self._cpu_group = cpu_group_of(self._sharding.group)
        self._built: tuple[Fingerprint, Engine] | None = None
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # Streams keep earlier ones.
        self._closed = False

    def current(self) -> Engine:
        """An engine holds views of layers, and graphs, so it cannot follow a change by itself."""
        model = self._model
        with self._cpu_group.sharing_errors():
            if self._closed:
                raise RuntimeError("this decoder has been closed")
            peft_models.check(self._wrapper)
            adapters = getattr(model, "peft_config", None) or {}
            self._sharding.check_adapters({name: vars(each) for name, each in adapters.items()})
            if adapters and self._sharding.shares_experts:
                check_no_copied_experts(model)
            model_checks.check_outer_calls(model)
            model_checks.check_autocast(model)
        # Ranks must send the same kind of message, and capture their graphs at the same steps.
        if self._cpu_group.size > 1:
            self._cpu_group.agree(_STAGE, identity.as_now(model, self.modules))
        [changed] = self._cpu_group.most(
            _STAGE, self._built is None or not self._built[0].still_holds()
        )
        if changed or self._built is None:
            self._built = None  # Its caches are freed first, unless a stream still needs them.
            options = self._usable_options()
            altered_by = adapter.alteration_in(model, self.modules)
            self._built = self._build(options, any(self._cpu_group.exchange(_STAGE, altered_by)))
        return self._built[1]

    def close(self) -> None:
        for engine in list(self._engines):
            engine.close()
        self._built, self._closed = None, True

    def _usable_options(self) -> dict[str, Any] | None:
        """None, to compile and capture nothing, if some rank's model cannot be compiled."""
        compiles = self._options is not None
        own_reason = adapter.why_not_compiled(self._model, self.modules) if compiles else None
        reasons = self._cpu_group.exchange(_STAGE, own_reason)
        if compiles and (reason := next(filter(None, reasons), None)):
            warn_uncompiled(reason)
            return None
        return self._options

    def _build(
        self, options: dict[str, Any] | None, is_altered: bool
    ) -> tuple[Fingerprint, Engine]:
        model, config, settings = self._model, self._config, self.settings
        if is_altered:  # A hook can depend on anything, so no checksum shows what is stale.
            settings = dataclasses.replace(settings, enable_prefix_caching=False)
        is_auto = config.draft_screen == AUTO_SCREEN
        with self._cpu_group.sharing_errors():
            model_checks.check_model(model)
            if Sharding.of(model) != self._sharding:
                raise ValueError("a sharded lm_head or mlp may be wrapped, but not replaced")
            self.modules = tuple(weights.converted(each, model) for each in self.modules)
            target, drafter = adapter.adapt(model, self.modules)
            proposer = choose_proposer(config, target, drafter)
            pays = is_auto and auto_screen.pays_here(proposer, config, settings, options)
            has_room = has_room_to_prefill(target.device)
        if not all(self._cpu_group.exchange("sizing a prefill", has_room)):
            settings = settings.with_short_prefills(self._sharding.expert_ranks)
        if is_auto:
            pays = all(self._cpu_group.exchange("choosing a draft screen", pays))
            config = dataclasses.replace(config, draft_screen="int4" if pays else None)
        with self._cpu_group.sharing_errors():
            fingerprint = Fingerprint(model, self.modules)
            ranks = self._sharding.expert_ranks
            engine = Engine(proposer, fingerprint.tensors, config, settings, options, ranks)
        self._engines.add(engine)
        return fingerprint, engine
