"""The decoder's settings, under TensorRT-LLM's names where it has them."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

from mtp_ops.decoding import options_file
from mtp_ops.ops import _checks
from mtp_ops.ops.screened_argmax import BITS

MAX_DRAFT_LEN = 64
_ALIASES = {
    "num_nextn_predict_layers": "max_draft_len",
    "num_speculative_tokens": "max_draft_len",
    "speculative_model_dir": "speculative_model",
    "method": "decoding_type",
}
# Switches between TensorRT-LLM's implementations of the same results.
_WITHOUT_EFFECT = ("mtp_eagle_one_model", "use_rejection_sampling")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """See docs/decoder.md for each key. Bad values raise ValueError or TypeError."""

    decoding_type: str = "MTP"
    max_draft_len: int = 3
    speculative_model: str | None = None
    use_mtp_vanilla: bool = False
    use_relaxed_acceptance_for_thinking: bool = False
    relaxed_topk: int = 1
    relaxed_delta: float = 0.0
    begin_thinking_phase_token: int = 128798
    end_thinking_phase_token: int = 128799
    draft_screen: str | None = None
    verify_screen: str | None = None

    def __post_init__(self) -> None:
        def check(name: str, checker: Any, **limits: int) -> None:
            object.__setattr__(self, name, checker(name, getattr(self, name), **limits))

        check("decoding_type", _decoding_type)
        check("max_draft_len", _checks.integer, most=MAX_DRAFT_LEN)
        check("speculative_model", _source)
        check("use_mtp_vanilla", _checks.flag)
        check("use_relaxed_acceptance_for_thinking", _checks.flag)
        check("relaxed_topk", _checks.integer, least=1)
        check("relaxed_delta", _probability)
        check("begin_thinking_phase_token", _checks.integer)
        check("end_thinking_phase_token", _checks.integer)
        check("draft_screen", _screen)
        check("verify_screen", _certain_screen)
        if self.begin_thinking_phase_token == self.end_thinking_phase_token:
            raise ValueError(
                f"begin_thinking_phase_token and end_thinking_phase_token must differ, "
                f"got {self.end_thinking_phase_token} for both"
            )

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "SpeculativeConfig":
        """Also takes aliases, and None for a default. Any fault raises ValueError."""
        fields = [field.name for field in dataclasses.fields(cls)]
        keys: dict[str, str] = {}  # by field, as they were written
        for key, value in settings.items():
            name = _ALIASES.get(key, key)
            if name not in (*fields, *_WITHOUT_EFFECT):
                close = difflib.get_close_matches(str(key), [*fields, *_ALIASES], n=1, cutoff=0.75)
                hint = (
                    f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(fields)}"
                )
                raise ValueError(f"unknown or unsupported key {key!r}; {hint}")
            if value is None:
                continue
            if name in keys and not _same(name, settings[keys[name]], value):
                raise ValueError(
                    f"{keys[name]} and {key} are the same setting, but are "
                    f"{settings[keys[name]]!r} and {value!r}"
                )
            keys[name] = key
        try:
            for name in keys.keys() & _WITHOUT_EFFECT:
                _checks.flag(name, settings[keys.pop(name)])
            return cls(**{name: settings[key] for name, key in keys.items()})
        except (TypeError, ValueError) as error:
            name, _, rest = str(error).partition(" ")
            raise ValueError(f"{keys.get(name, name)} {rest}") from None

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "SpeculativeConfig":
        """From the ``speculative_config`` block of a TensorRT-LLM options file."""
        try:
            return cls.from_dict(options_file.read_block(path))
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_yaml(self) -> str:
        """The text of an options file that :meth:`from_yaml` reads back."""
        return options_file.format_block(self.to_dict())


def _same(name: str, first: object, second: object) -> bool:
    return str(first).upper() == str(second).upper() if name == "decoding_type" else first == second


def _decoding_type(name: str, value: object) -> str:
    if not isinstance(value, str) or value.upper() != "MTP":
        raise ValueError(f"{name} must be 'MTP', in any letter case, got {value!r}")
    return "MTP"


def _source(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be a folder or a hub name, got {value!r}")
    return os.fspath(value)


def _screen(name: str, value: object) -> str | None:
    if value is not None and (not isinstance(value, str) or value.lower() not in BITS):
        raise ValueError(f"{name} must be 'int8' or 'int4', or left out, got {value!r}")
    return value and value.lower()


def _certain_screen(name: str, value: object) -> str | None:
    if value is not None and (not isinstance(value, str) or value.lower() != "int8"):
        raise ValueError(
            f"{name} must be 'int8', or left out, got {value!r}: only int8 is sure to give the "
            f"model's own token"
        )
    return value and value.lower()


def _probability(name: str, value: object) -> float:
    gap = _checks.number(name, value)
    if not 0 <= gap <= 1:
        raise ValueError(f"{name} is a gap in probability, so must be from 0 to 1, got {value}")
    return gap
