"""Holds the decoder's settings, under TensorRT-LLM's names where it has them."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mtp_ops.config import fields, options_file, other_engines
from mtp_ops.config.fields import field
from mtp_ops.ops.screening.screened_argmax import BITS
from mtp_ops.ops.tree.tree_arguments import MAX_BRANCHING, MAX_NODES, MAX_POOL
from mtp_ops.ops.tree.tree_grow import pool_size
from mtp_ops.runtime import caller, checks

AUTO_SCREEN = "auto"  # The decoder turns this draft screen into int4 or none.
AUTO = "Auto"  # The decoder turns this decoding type into the drafter that it finds, or n-grams.
DECODING_TYPES = ("MTP", "Eagle", "Eagle3", "DFlash", "DraftTarget", "NGram", AUTO)
MAX_DRAFT_LEN = 64
MAX_NGRAM_SIZE = 64
DEFAULT_BRANCHING = 8
_NOT_WITH_TREES = (
    "use_mtp_vanilla", "use_relaxed_acceptance_for_thinking", "draft_screen", "adaptive_draft_len"
)  # fmt: skip
_WITHOUT_NAMED_MODEL = ("MTP", "NGram", AUTO)


class DefaultDraftLen(int):
    """A draft length that the user left out, so that each decoder chooses its own."""


_LEFT_OUT = DefaultDraftLen(3)


def _draft_len(name: str, value: object) -> int:
    if isinstance(value, DefaultDraftLen):
        return value
    return _LEFT_OUT if value is None else checks.integer(name, value, most=MAX_DRAFT_LEN)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """See docs/decoder.md for each key. Bad values raise ValueError or TypeError."""

    decoding_type: str = field("MTP", fields.drafter_type, options=DECODING_TYPES)
    max_draft_len: int = field(_LEFT_OUT, _draft_len)
    adaptive_draft_len: bool | None = field(None, checks.flag)
    speculative_model: str | None = field(None, fields.folder_or_hub_name)
    max_matching_ngram_size: int = field(8, checks.integer, least=1, most=MAX_NGRAM_SIZE)
    min_matching_ngram_size: int = field(1, checks.integer, least=1, most=MAX_NGRAM_SIZE)
    use_mtp_vanilla: bool = field(False, checks.flag)
    use_relaxed_acceptance_for_thinking: bool = field(False, checks.flag)
    relaxed_topk: int = field(1, checks.integer, least=1)
    relaxed_delta: float = field(0.0, fields.probability_gap)
    begin_thinking_phase_token: int = field(128798, checks.integer)
    end_thinking_phase_token: int = field(128799, checks.integer)
    draft_screen: str | None = field(
        AUTO_SCREEN, fields.one_of_or_off, options=[*BITS, AUTO_SCREEN]
    )
    verify_screen: str | None = field(
        None, fields.one_of, options=["int8"], reason="only that is sure to give the model's token"
    )
    eagle_choices: Sequence[Sequence[int]] | None = field(
        None, fields.tree_choices, max_depth=MAX_DRAFT_LEN
    )
    use_dynamic_tree: bool = field(False, checks.flag)
    dynamic_tree_max_topK: int | None = field(None, checks.integer, least=1, most=MAX_BRANCHING)
    max_total_draft_tokens: int | None = field(None, checks.integer, most=MAX_NODES - 1)
    eagle3_layers_to_capture: Sequence[int] | None = field(None, fields.layer_set)
    posterior_threshold: float = field(0.0, checks.not_negative)
    posterior_alpha: float | None = field(None, checks.not_negative)
    enable_attention_dp: bool = field(False, checks.flag)
    enable_lm_head_tp_in_adp: bool = field(False, checks.flag)

    def __post_init__(self) -> None:
        for name, check in fields.checks_of(SpeculativeConfig).items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.eagle_choices and self.max_draft_len:
            object.__setattr__(self, "max_draft_len", max(map(len, self.eagle_choices)))
        self._check_together()
        if self.enable_lm_head_tp_in_adp and not self.enable_attention_dp:
            message = "enable_lm_head_tp_in_adp does nothing without enable_attention_dp."
            caller.warn(message)

    @property
    def has_draft_len(self) -> bool:
        """Whether ``max_draft_len`` was given."""
        return not isinstance(self.max_draft_len, DefaultDraftLen)

    @property
    def adapts(self) -> bool:
        """Relaxed acceptance does not by default, because its text depends on the drafts."""
        if self.adaptive_draft_len is not None:
            return self.adaptive_draft_len and self.max_draft_len > 0
        stays_fixed = self.has_trees or self.use_relaxed_acceptance_for_thinking
        return not (self.has_draft_len or stays_fixed)

    @property
    def needs_weights(self) -> bool:
        """Whether there are drafts, and they come from a drafter's weights."""
        return self.max_draft_len > 0 and self.decoding_type != "NGram"

    @property
    def has_trees(self) -> bool:
        return bool(self.max_draft_len and (self.eagle_choices or self.use_dynamic_tree))

    @property
    def branching(self) -> int:
        """This is the most children that the drafter gives one node."""
        if not self.has_trees:
            return 1
        if self.eagle_choices:
            return 1 + max(choice[-1] for choice in self.eagle_choices)
        return self.dynamic_tree_max_topK or DEFAULT_BRANCHING

    @property
    def num_nodes(self) -> int:
        """A step checks this many tokens for each request: the newest one, and the drafts."""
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
            if getattr(self, name) not in (None, False, AUTO_SCREEN) and self.has_trees:
                raise ValueError(f"{name} works only on a chain of drafts, not on a tree")
        if self.posterior_threshold and not (self.eagle_choices or self.use_dynamic_tree):
            raise ValueError("posterior_threshold needs eagle_choices or use_dynamic_tree")
        if self.max_draft_len:
            self._check_type()
        if self.min_matching_ngram_size > self.max_matching_ngram_size:
            raise ValueError(
                f"min_matching_ngram_size is {self.min_matching_ngram_size}, which is more than "
                f"the max_matching_ngram_size of {self.max_matching_ngram_size}"
            )
        if self.begin_thinking_phase_token == self.end_thinking_phase_token:
            raise ValueError(
                f"begin_thinking_phase_token and end_thinking_phase_token must differ, "
                f"got {self.end_thinking_phase_token} for both"
            )

    def _check_type(self) -> None:
        if self.decoding_type not in _WITHOUT_NAMED_MODEL and not self.speculative_model:
            raise ValueError(f"decoding_type {self.decoding_type!r} needs a speculative_model")
        if self.decoding_type == "NGram":
            for name in ("speculative_model", "use_mtp_vanilla", "eagle3_layers_to_capture"):
                if getattr(self, name):
                    raise ValueError(
                        f"{name} has no place with n-gram lookup, which has no weights"
                    )
            if self.has_trees:
                raise ValueError("a tree needs an MTP head or an EAGLE drafter, not n-gram lookup")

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
        """Takes other engines' keys too. Any fault raises ValueError.

        None stands for a key's default, except that it turns ``draft_screen`` off.
        """
        try:
            return cls(**other_engines.to_fields(settings, fields.checks_of(SpeculativeConfig)))
        except TypeError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "SpeculativeConfig":
        """Reads the ``speculative_config`` and the parallel keys of a TensorRT-LLM options file."""
        if isinstance(path, str) and "\n" in path.strip():
            raise ValueError("from_yaml takes a file's path, not its text; write that to a file")
        try:
            return cls.from_dict(options_file.read(path, fields.checks_of(SpeculativeConfig)))
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
        except RecursionError:
            raise ValueError(f"{os.fspath(path)}: the file is nested too deep") from None

    def to_dict(self) -> dict[str, Any]:
        """A ``max_draft_len`` that was left out is None."""
        return {name: _plain(value) for name, value in vars(self).items()}

    def to_yaml(self) -> str:
        """Returns the text of an options file that :meth:`from_yaml` reads back."""
        return options_file.format_text(self.to_dict())


def _plain(value: object) -> object:
    if isinstance(value, DefaultDraftLen):
        return None
    return [_plain(each) for each in value] if isinstance(value, tuple) else value
