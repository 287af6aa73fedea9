"""What a comparison has found. ``dataclasses.asdict`` of a report is its JSON."""

import dataclasses

from mtp_ops.runtime.printable import printable

EAGER, COMPILED = "transformers", "transformers, compiled"
PLAIN, DRAFTING = "mtp-ops, no drafts", "mtp-ops, with drafts"


@dataclasses.dataclass
class Difference:
    """Where a reply first leaves the reference's."""

    prompt: str
    token: int  # from 1
    logit_gap: float  # It lies between the two tokens, in a plain forward pass of the model.


@dataclasses.dataclass
class Row:
    """One contender's figures. Those that would mean nothing are None."""

    name: str
    prefill_ms: float
    step_ms: float
    tokens_per_second: float | None = None
    speedup: float | None = None
    step_bytes: float | None = None
    floor_ms: float | None = None
    floor_share: float | None = None
    differences: list[Difference] | None = None


@dataclasses.dataclass
class Acceptance:
    tokens_per_step: float
    drafts_per_step: float
    by_position: list[float]


@dataclasses.dataclass
class Report:
    model: str
    device: str
    dtype: str
    quantized: bool
    dummy_weights: bool
    compiled: bool
    attention: str  # transformers' kind
    versions: dict[str, str]
    drafter: str
    max_draft_len: int
    adaptive_draft_len: bool
    batch_size: int
    prompts: int
    prompt_tokens: int
    new_tokens: int
    repeats: int
    bytes_per_second: float
    rows: list[Row] = dataclasses.field(default_factory=list)
    baseline: str | None = None  # The speedups are over this row.
    reference: str | None = None  # The differences are from this row's replies.
    acceptance: Acceptance | None = None
    failures: dict[str, str] = dataclasses.field(default_factory=dict)  # by what is missing

    def row(self, name: str) -> Row:
        return next(row for row in self.rows if row.name == name)

    def title(self) -> str:
        weights = [self.dtype, *["quantised"] * self.quantized, *["dummy"] * self.dummy_weights]
        return printable(f"{self.model} ({', '.join(weights)}) on {self.device}")
