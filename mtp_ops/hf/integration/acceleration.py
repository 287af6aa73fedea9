"""Makes a transformers model's own ``generate`` and ``generate_batch`` run the decoder."""

import copy
import functools
import inspect
import re
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import Cache, GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.decoder import SpeculativeDecoder
from mtp_ops.hf.guards import peft_models
from mtp_ops.hf.integration import custom_generate
from mtp_ops.hf.integration.generate_batch import BatchCall
from mtp_ops.runtime import caller

Model = TypeVar("Model", bound=nn.Module)
_LATER_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[2:]
[_CACHE_FIELD] = GenerateDecoderOnlyOutput.__annotations__.keys() & custom_generate.CACHE_KEYWORDS


def accelerate(model: Model, config: SpeculativeConfig | None = None, **options: Any) -> Model:
    """Returns the model, whose ``generate`` and ``generate_batch`` now run a decoder.

    The ``options`` are those of ``SpeculativeDecoder``. A call that it refuses runs transformers'
    own loop, with a warning for each reason. The model may lie in a peft wrapper, or get one
    later.
    """
    inner: Any = peft_models.unwrap(model)
    decoder = SpeculativeDecoder(model, config, **options)
    undo_accelerate(inner)
    inner.generate = AcceleratedGenerate(inner, config, options, vars(inner).get("generate"))
    inner.generate.decoder = decoder
    earlier = vars(inner).get("generate_batch")
    inner.generate_batch = AcceleratedGenerateBatch(inner, inner.generate, earlier)
    return model


def undo_accelerate(model: Model) -> Model:
    """Returns the model with its earlier methods. Running calls go on to their end."""
    inner: Any = peft_models.unwrap(model)
    if not isinstance(inner, GenerationMixin):
        raise TypeError(f"model must be a transformers causal LM, got {type(model).__name__}")
    for name in ("generate", "generate_batch"):
        if isinstance(
            ours := vars(inner).get(name), AcceleratedGenerate | AcceleratedGenerateBatch
        ):
            delattr(inner, name)
            if ours.earlier is not None:
                setattr(inner, name, ours.earlier)
    return model


class AcceleratedGenerate:
    """``earlier`` is a ``generate`` that the model had in place of its class's."""

    __name__ = "generate"

    def __init__(
        self, model: Any, config: SpeculativeConfig | None, options: dict[str, Any], earlier: Any
    ) -> None:
        self._model, self._config, self._options, self.earlier = model, config, options, earlier
        self._fallbacks = _Fallbacks(self.__name__)
        method = type(model).generate
        self.__doc__, self.__signature__ = method.__doc__, inspect.signature(method.__get__(model))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A copy of the model makes a decoder of its own, at its first call."""
        return type(self), (self._model, self._config, self._options, self.earlier)

    @functools.cached_property
    def decoder(self) -> SpeculativeDecoder:
        return SpeculativeDecoder(self._model, self._config, **self._options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = self.earlier or functools.partial(type(self._model).generate, self._model)
        kwargs = _without_absent_cache(args, kwargs)
        given = dict(zip(_LATER_PARAMETERS, args[1:], strict=False)) | kwargs
        # transformers hands a call with a paged cache to generate_batch.
        if given.get("custom_generate") is not None or given.get("cache_implementation") == "paged":
            return plain(*args, **kwargs)
        attempt = _Attempt(given.get("streamer"))
        try:
            if len(args) > 1 and getattr(plain, "func", None) is not GenerationMixin.generate:
                raise ValueError("the model has a generate of its own, and positional settings")
            _check_call(self._model, given)
            ours = _with_stop_criteria(given) | {"custom_generate": self.decoder}
            if given.get("streamer") is not None:
                ours["streamer"] = attempt
            with custom_generate.telling_start(attempt.start):
                result = plain(*args[:1], **ours)
            if isinstance(result, GenerateDecoderOnlyOutput) and _CACHE_FIELD not in result:
                setattr(result, _CACHE_FIELD, _AbsentCache())
            return result
        except (TypeError, ValueError) as error:
            if attempt.has_started:
                raise
            attempt.forget()
            reason = str(error)
        finally:
            attempt.start()  # A reader of the streamer must hear of any other end.
        result = plain(*args, **kwargs)  # If the call itself is at fault, this says so.
        self._fallbacks.note(reason)
        return result


class AcceleratedGenerateBatch:
    """Shares the decoder of ``generate``. ``earlier`` is as there."""

    __name__ = "generate_batch"

    def __init__(self, model: Any, generate: AcceleratedGenerate, earlier: Any) -> None:
        self._model, self._generate, self.earlier = model, generate, earlier
        self._fallbacks = _Fallbacks(self.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, own = self._model, type(self._model).generate_batch
        try:
            if self.earlier is not None or own is not GenerationMixin.generate_batch:
                raise ValueError("the model has a generate_batch of its own")
            call = BatchCall(model, self._generate.decoder._stream, *args, **kwargs)
        except (TypeError, ValueError) as error:
            reason = str(error)
        else:
            return call.run()
        result = (self.earlier or functools.partial(own, model))(*args, **kwargs)
        self._fallbacks.note(reason)
        return result


class _Fallbacks:
    """Warns once of each reason, whatever its numbers."""

    def __init__(self, method: str) -> None:
        self._method, self._warned = method, set[str]()

    def note(self, reason: str) -> None:
        if (kind := re.sub(r"\d+", "", reason)) not in self._warned:
            self._warned.add(kind)
            caller.warn(f"{self._method} ran transformers' own loop, and so slowly: {reason}")


class _Attempt:
    """Holds a streamer's calls back until the decoder starts, or a refusal would end its text."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._held, self.has_started = streamer, list[Any](), False

    def put(self, tokens: Tensor) -> None:
        self._pass_on(functools.partial(self._streamer.put, tokens))

    def end(self) -> None:
        self._pass_on(self._streamer.end)

    def start(self) -> None:
        self.has_started = True
        while self._held:
            self._held.pop(0)()

    def forget(self) -> None:
        self._held.clear()

    def _pass_on(self, call: Any) -> None:
        self._held.append(call)
        if self.has_started:
            self.start()


class _AbsentCache:
    """Stands in a result. With None, a ``forward`` that went on from it would lack its context."""

    def __getattr__(self, name: str) -> Any:
        # Code that only probes a value, as copying does, must find an ordinary object.
        kind = RuntimeError if hasattr(Cache, name) or name == "layers" else AttributeError
        raise kind(
            "an accelerated generate returns no cache. Pass the whole text to generate, which "
            "reuses what it has read; or give generate a cache of your own to fill"
        )


def _without_absent_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call that has the whole text needs no cache. With a longer mask, it has only the end."""
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    mask = kwargs.get("attention_mask")
    if ids is None or (mask is not None and mask.shape[-1] > ids.shape[-1]):
        return kwargs
    return {name: value for name, value in kwargs.items() if not isinstance(value, _AbsentCache)}


def _check_call(model: Any, given: dict[str, Any]) -> None:
    """Refuses what ``custom_generate`` would ignore, or refuse only after changing the model."""
    config = given.get("generation_config")
    if any(given.get(name) is not None for name in custom_generate.CACHE_KEYWORDS):
        raise ValueError("the call has a cache of its own")
    if getattr(config, "is_assistant", False):
        raise ValueError("the model is another's assistant_model")
    if model.generation_config.stop_strings:
        raise ValueError("the model's generation_config has stop_strings; give them in the call")
    for name in peft_models.call_arguments(model):
        raise ValueError(f"the decoder does not support peft's {name}")


def _with_stop_criteria(given: dict[str, Any]) -> dict[str, Any]:
    """transformers does not pass its ``tokenizer`` on to a ``custom_generate``."""
    config, tokenizer = given.get("generation_config"), given.get("tokenizer")
    strings = given.get("stop_strings", getattr(config, "stop_strings", None))
    if tokenizer is None or not strings:
        return given
    criteria = StoppingCriteriaList(given.get("stopping_criteria") or ())
    if StopStringCriteria not in map(type, criteria):  # The caller's own would take its place.
        criteria.append(StopStringCriteria(tokenizer, strings))
    if config is not None:
        config = copy.copy(config)
        config.stop_strings = None
    own = {"stopping_criteria": criteria, "stop_strings": None, "generation_config": config}
    return given | own
