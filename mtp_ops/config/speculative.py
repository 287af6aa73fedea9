"""The decoder's settings, under TensorRT-LLM's names where it has them."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mtp_ops.config import options_file
from mtp_ops.ops.sampling import sampling_settings
from mtp_ops.ops.screening.screened_argmax import BITS
from mtp_ops.ops.tree.draft_tree import DraftTree
from mtp_ops.ops.tree.tree_arguments import MAX_BRANCHING, MAX_NODES, MAX_POOL
from mtp_ops.ops.tree.tree_grow import pool_size
from mtp_ops.runtime import caller, checks

MAX_DRAFT_LEN = 64
DEFAULT_BRANCHING = 8
_DECODING_TYPES = {name.upper(): name for name in ("MTP", "Eagle", "Eagle3")}
# vLLM has a name for each family's MTP layers, such as deepseek_mtp. Ours follow from the model.
_FAMILYS_MTP = re.compile(r"\w+_mtp", re.IGNORECASE)
_LAYER_COUNT = "num_nextn_predict_layers"
_ALIASES = {
    _LAYER_COUNT: "max_draft_len",
    "num_speculative_tokens": "max_draft_len",
    "speculative_model_dir": "speculative_model",
    "model": "speculative_model",
    "method": "decoding_type",
    "enable_lm_tp_in_adp": "enable_lm_head_tp_in_adp",
}
# TensorRT-LLM has these at the top level of an options file.
_OUTSIDE_BLOCK = ("enable_attention_dp", "enable_lm_head_tp_in_adp", "enable_lm_tp_in_adp")
# These can mean something else at the top level.
_GENERIC = ("model", "method")
_PATHS = ("speculative_model", "speculative_model_dir", "model")
# Other engines' keys, with the values under which they give our results.
_WITHOUT_EFFECT: dict[str, tuple[object, ...]] = {
    "mtp_eagle_one_model": (True, False),
    "eagle3_one_model": (True, False),
    "use_rejection_sampling": (True, False),
    "allow_advanced_sampling": (True, False),
    "use_local_argmax_reduction": (True, False),
    "eagle3_model_arch": ("llama3",),
    "draft_tensor_parallel_size": (1,),
    "draft_sample_method": ("greedy",),
    "rejection_sample_method": ("standard",),
}
_NOT_WITH_TREES = ("use_mtp_vanilla", "use_relaxed_acceptance_for_thinking", "draft_screen")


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
    eagle_choices: Sequence[Sequence[int]] | None = None
    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: int | None = None
    max_total_draft_tokens: int | None = None
    eagle3_layers_to_capture: Sequence[int] | None = None
    posterior_threshold: float = 0.0
    posterior_alpha: float | None = None
    enable_attention_dp: bool = False
    enable_lm_head_tp_in_adp: bool = False

    def __post_init__(self) -> None:
        def check(name: str, checker: Any, **limits: int) -> None:
            object.__setattr__(self, name, checker(name, getattr(self, name), **limits))

        def check_if_given(name: str, checker: Any, **limits: int) -> None:
            if getattr(self, name) is not None:
                check(name, checker, **limits)

        check("decoding_type", _decoding_type)
        check("max_draft_len", checks.integer, most=MAX_DRAFT_LEN)
        check("speculative_model", _source)
        check("use_mtp_vanilla", checks.flag)
        check("use_relaxed_acceptance_for_thinking", checks.flag)
        check("relaxed_topk", checks.integer, least=1)
        check("relaxed_delta", _probability)
        check("begin_thinking_phase_token", checks.integer)
        check("end_thinking_phase_token", checks.integer)
        check("draft_screen", _screen)
        check("verify_screen", _certain_screen)
        check_if_given("eagle_choices", _choices)
        check("use_dynamic_tree", checks.flag)
        check_if_given("dynamic_tree_max_topK", checks.integer, least=1, most=MAX_BRANCHING)
        check_if_given("max_total_draft_tokens", checks.integer, most=MAX_NODES - 1)
        check_if_given("eagle3_layers_to_capture", _layers)
        check("posterior_threshold", sampling_settings.check_not_negative)
        check_if_given("posterior_alpha", sampling_settings.check_not_negative)
        check("enable_attention_dp", checks.flag)
        check("enable_lm_head_tp_in_adp", checks.flag)
        if self.eagle_choices and self.max_draft_len:
            object.__setattr__(self, "max_draft_len", max(map(len, self.eagle_choices)))
        self._check_together()
        if self.enable_lm_head_tp_in_adp and not self.enable_attention_dp:
            message = "enable_lm_head_tp_in_adp does nothing without enable_attention_dp."
            caller.warn(message)

    @property
    def has_trees(self) -> bool:
        return bool(self.max_draft_len and (self.eagle_choices or self.use_dynamic_tree))

    @property
    def branching(self) -> int:
        """The most tokens that the drafter picks at one node."""
        if not self.has_trees:
            return 1
        if self.eagle_choices:
            return 1 + max(choice[-1] for choice in self.eagle_choices)
        return self.dynamic_tree_max_topK or DEFAULT_BRANCHING

    @property
    def num_nodes(self) -> int:
        """The tokens that a step checks for each request: the newest one, and the drafts."""
        if not self.has_trees:
            return 1 + self.max_draft_len
        if self.eagle_choices:
            return 1 + len(self.eagle_choices)
        k, depth = self.branching, self.max_draft_len
        return 1 + min(self.max_total_draft_tokens or k * depth, pool_size(depth, k), MAX_NODES - 1)

    def _check_together(self) -> None:
        if self.eagle_choices and self.use_dynamic_tree:
            raise ValueError("eagle_choices fixes the tree, so use_dynamic_tree must be off")
        if self.dynamic_tree_max_topK and not self.use_dynamic_tree:
            raise ValueError("dynamic_tree_max_topK has no effect without use_dynamic_tree")
        if self.max_draft_len:
            self._check_sizes()
        for name in _NOT_WITH_TREES:
            if getattr(self, name) and self.has_trees:
                raise ValueError(f"{name} works only on a chain of drafts, not on a tree")
        if self.posterior_threshold and not (self.eagle_choices or self.use_dynamic_tree):
            raise ValueError("posterior_threshold needs eagle_choices or use_dynamic_tree")
        if self.decoding_type != "MTP" and self.max_draft_len and not self.speculative_model:
            raise ValueError(f"decoding_type {self.decoding_type!r} needs a speculative_model")
        if self.begin_thinking_phase_token == self.end_thinking_phase_token:
            raise ValueError(
                f"begin_thinking_phase_token and end_thinking_phase_token must differ, "
                f"got {self.end_thinking_phase_token} for both"
            )

    def _check_sizes(self) -> None:
        total, k, depth = self.max_total_draft_tokens, self.branching, self.max_draft_len
        if not self.use_dynamic_tree:
            drafts = self.num_nodes - 1
            if total not in (None, drafts):
                owner = "eagle_choices" if self.eagle_choices else "a chain of max_draft_len"
                raise ValueError(
                    f"max_total_draft_tokens is {total}, but {owner} has {drafts} drafts; "
                    f"it sets their number only with use_dynamic_tree"
                )
        elif total is not None and total < depth:
            raise ValueError(
                f"max_total_draft_tokens is {total}, too few for a max_draft_len of {depth}"
            )
        elif pool_size(depth, k) > MAX_POOL:
            raise ValueError(
                f"dynamic_tree_max_topK of {k} and max_draft_len of {depth} give "
                f"{pool_size(depth, k)} candidates; the most is {MAX_POOL}"
            )

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "SpeculativeConfig":
        """Also takes aliases, and None for a default. Any fault raises ValueError."""
        fields = [field.name for field in dataclasses.fields(cls)]
        keys: dict[str, str] = {}  # by field, as they were written
        has_depth = any(
            key != _LAYER_COUNT and _ALIASES.get(key, key) == "max_draft_len" and value is not None
            for key, value in settings.items()
        )
        for key, value in settings.items():
            name = _ALIASES.get(key, key)
            if name not in (*fields, *_WITHOUT_EFFECT):
                known = [*fields, *_ALIASES, *_WITHOUT_EFFECT]
                close = difflib.get_close_matches(str(key), known, n=1, cutoff=0.75)
                hint = (
                    f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(fields)}"
                )
                raise ValueError(f"unknown or unsupported key {key!r}; {hint}")
            # Beside a depth, this one counts the checkpoint's layers, which its tensors show.
            if value is None or (key == _LAYER_COUNT and has_depth and type(value) is int):
                continue
            if name in keys and not _same(name, settings[keys[name]], value):
                raise ValueError(
                    f"{keys[name]} and {key} are the same setting, but are "
                    f"{settings[keys[name]]!r} and {value!r}"
                )
            keys[name] = key
        try:
            for name in keys.keys() & _WITHOUT_EFFECT:
                _check_without_effect(name, settings[keys.pop(name)])
            return cls(**{name: settings[key] for name, key in keys.items()})
        except (TypeError, ValueError) as error:
            name, _, rest = str(error).partition(" ")
            raise ValueError(f"{keys.get(name, name)} {rest}") from None

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "SpeculativeConfig":
        """From a TensorRT-LLM options file: its ``speculative_config``, and its parallel keys."""
        keys = [*(field.name for field in dataclasses.fields(cls)), *_ALIASES]
        inside = [key for key in keys if key not in (*_OUTSIDE_BLOCK, *_GENERIC)]
        if isinstance(path, str) and "\n" in path.strip():
            raise ValueError("from_yaml takes a file's path, not its text; write that to a file")
        try:
            return cls.from_dict(options_file.read(path, _OUTSIDE_BLOCK, inside, _PATHS))
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in vars(self).items()}

    def to_yaml(self) -> str:
        """The text of an options file that :meth:`from_yaml` reads back."""
        return options_file.format_text(self.to_dict(), _OUTSIDE_BLOCK)


def _plain(value: object) -> object:
    return [_plain(each) for each in value] if isinstance(value, tuple) else value


def _same(name: str, first: object, second: object) -> bool:
    return _type_named(first) == _type_named(second) if name == "decoding_type" else first == second


def _check_without_effect(name: str, value: object) -> None:
    allowed = _WITHOUT_EFFECT[name]
    if not any(type(value) is type(each) and value == each for each in allowed):
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}")


def _type_named(value: object) -> str:
    return "MTP" if _FAMILYS_MTP.fullmatch(str(value)) else str(value).upper()


def _decoding_type(name: str, value: object) -> str:
    if not isinstance(value, str) or _type_named(value) not in _DECODING_TYPES:
        raise ValueError(
            f"{name} must be 'MTP', 'Eagle' or 'Eagle3', in any letter case, got {value!r}"
        )
    return _DECODING_TYPES[_type_named(value)]


def _choices(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    """In the order of the nodes. Command lines and some options files give them as text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(
            f"{name} must be a list such as [[0], [0, 0], [1]], got {value!r}"
        ) from None
    try:
        tree = DraftTree.from_choices(value.choices if isinstance(value, DraftTree) else value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"eagle_{error}") from None
    if not 1 <= tree.max_depth <= MAX_DRAFT_LEN:
        raise ValueError(f"{name} must be from 1 to {MAX_DRAFT_LEN} deep, got {tree.max_depth}")
    if max(tree.ranks) >= MAX_BRANCHING:
        raise ValueError(f"{name} must have ranks below {MAX_BRANCHING}, got {max(tree.ranks)}")
    return tuple(map(tuple, tree.choices))


def _layers(name: str, value: object) -> tuple[int, ...]:
    """A set, so the order in which it is written means nothing."""
    if not isinstance(value, list | tuple | set) or not value:
        raise TypeError(f"{name} must be a list of layers, got {value!r}")
    layers = sorted(checks.integer(name, layer) for layer in value)
    if len(set(layers)) < len(layers):
        raise ValueError(f"{name} must name each layer once, got {layers}")
    return tuple(layers)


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
    gap = checks.number(name, value)
    if not 0 <= gap <= 1:
        raise ValueError(f"{name} is a gap in probability, so must be from 0 to 1, got {value}")
    return gap
