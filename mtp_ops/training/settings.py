"""What a training run is asked to do. Equal settings and data give an equal drafter."""

import dataclasses
from pathlib import Path

from mtp_ops.runtime.sizes import ceil_div

DRAFTERS = ("mtp", "dflash", "dspark")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TOKENS = 100_000
# AdamW's rate suits a narrow model. A wider one gets less, in proportion.
_LEARNING_RATE, _NARROW_WIDTH = 2e-3, 1024


@dataclasses.dataclass(frozen=True)
class TrainingSettings:
    """The budget is ``steps`` or ``tokens``. Both count repeats of a reply."""

    model: str = DEFAULT_MODEL
    drafter: str = DRAFTERS[0]
    data: Path | None = None
    held_out: Path | None = None
    steps: int | None = None
    tokens: int | None = None
    epochs: int = 4
    batch_tokens: int = 384
    reply_tokens: int = 128
    prompt_tokens: int = 1024
    learning_rate: float | None = None
    layers: int = 2  # These two are a block drafter's.
    block_size: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        if self.steps is not None and self.tokens is not None:
            raise ValueError("give the budget in --steps or in --tokens, not in both")
        sizes = self.layers, self.block_size
        if self.drafter == "mtp" and sizes != (
            TrainingSettings.layers,
            TrainingSettings.block_size,
        ):
            raise ValueError("--layers and --block-size are for a block drafter; set --drafter")

    @property
    def trained_tokens(self) -> int:
        return self.steps * self.batch_tokens if self.steps else self.tokens or DEFAULT_TOKENS

    @property
    def written_tokens(self) -> int:
        return ceil_div(self.trained_tokens, self.epochs)

    def peak_rate(self, hidden_size: int) -> float:
        return self.learning_rate or _LEARNING_RATE * min(_NARROW_WIDTH / hidden_size, 1)
