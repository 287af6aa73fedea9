"""The interfaces of a drafter's module, and of its files."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.runtime.checksum import checksum
from mtp_ops.spec_decode.models import DraftParts, Target


class Drafter(nn.Module):
    """A decoder has several MTP modules, or one drafter of another kind."""

    kind: ClassVar[str]  # Messages call it so, after an article.
    decoding_types: ClassVar[tuple[str, ...]]  # These ask for it.
    drafts_trees: ClassVar[bool] = False

    def default_draft_len(self) -> int:
        """Returns the ``max_draft_len`` for a config that leaves it out."""
        return int(SpeculativeConfig.max_draft_len)

    def materialise(
        self, fill: weights.Fill, model: PreTrainedModel, quantization: str | None
    ) -> None:
        """Gives a blank drafter its weights, on the model's device and in its dtype."""
        weights.materialise_drafter(self, fill, model, quantization)

    def check(self, model_config: PreTrainedConfig, config: SpeculativeConfig) -> None:
        """Raises ValueError, with the cause, if it does not fit the model or the config."""

    def adapt(self, target: Target, model_config: PreTrainedConfig) -> DraftParts:
        """Presents it to the engine. ``model_config`` names our attention."""
        raise NotImplementedError

    def spellings(self, model_config: PreTrainedConfig, name: str) -> list[str]:
        """Returns the names that a ``state_dict`` key may have in a checkpoint."""
        return [name]

    def identity(self) -> Any:
        """Returns what ranks must agree on, beside the weights."""
        return None


# This gives the drafter's modules, for a model that has its weights and a ``quantization``.
LoadDrafter = Callable[[PreTrainedModel, str | None], Sequence[Drafter]]


class Wanted(NamedTuple):
    """What a drafter has to fit."""

    model: PreTrainedModel  # It may still be on the meta device.
    config: SpeculativeConfig
    find_tokenizer: Callable[[], Any]  # Gives the model's, or None.


class DrafterFormat(NamedTuple):
    """How a drafter with a folder of its own is found, loaded and saved."""

    module: type[Drafter]
    is_stored_in: Callable[[Checkpoint], bool]
    # Checks all that the files' headers show, so that a misfit is refused before a long load.
    open: Callable[[Checkpoint, Wanted], LoadDrafter]
    # These two read config.json alone, for random weights. A blank lies on the meta device.
    is_declared_in: Callable[[Folder], bool]
    blank: Callable[[Folder, Wanted], Drafter]
    save: Callable[[Any, Path], None]
    # Such a folder can hold nothing else, so it is not read as the kind that a config asks for.
    has_own_model_type: bool = False


def loader_of(blank: Drafter, fill: weights.Fill) -> LoadDrafter:
    """Each load fills a copy, so the blank stays on the meta device."""

    def load(model: PreTrainedModel, quantization: str | None) -> list[Drafter]:
        module = copy.deepcopy(blank)
        module.materialise(fill, model, quantization)
        return [module]

    return load


def d2t_identity(d2t: Tensor | None) -> str | None:
    """Ranks that mapped a draft to different ids would run the model on different tokens."""
    return None if d2t is None else checksum([d2t])
