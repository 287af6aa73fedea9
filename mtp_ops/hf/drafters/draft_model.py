"""Runs any small model of a supported family as a drafter."""

from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel

from mtp_ops.hf.adapting.adapter import adapt_model
from mtp_ops.hf.checkpoints import target as targets
from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.checkpoints.model_files import write_model
from mtp_ops.hf.drafters.base import Drafter, DrafterFormat, LoadDrafter, Wanted, loader_of
from mtp_ops.hf.families import families, text_config
from mtp_ops.hf.sharding import Sharding
from mtp_ops.spec_decode.models import DraftModel, Target

_DEFAULT_DRAFT_LEN = 5
# Models that share a tokenizer pad their vocabularies to different multiples.
_MOST_PADDING = 0.01


class DraftModelModule(Drafter):
    kind, decoding_types = "draft model", ("DraftTarget",)

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def default_draft_len(self) -> int:
        return _DEFAULT_DRAFT_LEN

    def materialise(
        self, fill: weights.Fill, model: PreTrainedModel, quantization: str | None
    ) -> None:
        targets.materialise(self.model, fill, model.device, Sharding(), quantization)

    def adapt(self, target: Target, model_config: PreTrainedConfig) -> DraftModel:
        # Frequencies and scales are no weights, so they have not followed those to another device.
        for part in targets.beside_layers(self.model.get_decoder()).values():
            part.to(target.device)
        own = adapt_model(self.model)
        return DraftModel(
            embed=own.embed,
            rotary=own.rotary,
            layers=own.layers,
            norm=own.norm,
            head=own.head,
            head_weights=own.head_weights,
            expert_share=own.expert_share,
            shared_vocabulary=min(own.vocabulary, target.vocabulary),
            why_not_captured=own.why_not_captured,
            pads_contexts=own.pads_contexts,
            per_layer_inputs=own.per_layer_inputs,
        )


def _is_declared_in(folder: Folder) -> bool:
    return folder.settings.get("model_type") in [*families()]


def _blank(folder: Folder, wanted: Wanted) -> DraftModelModule:
    targets.family_in(folder)
    _check_vocabulary(folder, wanted)
    return DraftModelModule(targets.blank_model(folder, wanted.model.dtype))


def _open(checkpoint: Checkpoint, wanted: Wanted) -> LoadDrafter:
    blank = _blank(checkpoint.folder, wanted)
    fill = targets.stored_weights(checkpoint, blank.model, checkpoint.folder.family)
    return loader_of(blank, fill)


def _check_vocabulary(folder: Folder, wanted: Wanted) -> None:
    """Added tokens may differ, since a family's releases rename their reserved ones."""
    own = folder.tokenizer()
    theirs = own and wanted.find_tokenizer()
    if not theirs:
        size, other = folder.config.vocab_size, text_config(wanted.model).vocab_size
        if abs(size - other) > other * _MOST_PADDING:
            raise ValueError(
                f"the draft model in {folder.source} must have the model's tokenizer, but its "
                f"vocabulary (vocab_size) is {size}, and the model's is {other}"
            )
        return
    added = {*own.get_added_vocab().values(), *theirs.get_added_vocab().values()}
    tokens, others = (
        {index: token for token, index in each.get_vocab().items()} for each in (own, theirs)
    )
    for index in sorted((tokens.keys() | others.keys()) - added):
        if tokens.get(index) != others.get(index):
            raise ValueError(
                f"the draft model in {folder.source} must have the model's tokenizer, but its id "
                f"{index} is {tokens.get(index)!r}, and the model's is {others.get(index)!r}"
            )


def _save(module: DraftModelModule, folder: Path) -> None:
    write_model(module.model, [], folder)


FORMAT = DrafterFormat(
    DraftModelModule,
    lambda checkpoint: _is_declared_in(checkpoint.folder),
    _open,
    _is_declared_in,
    _blank,
    _save,
)
