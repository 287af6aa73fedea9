"""Gemma 4's assistants, whose layers attend to the model's own keys and values."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.adapting.layers import adapt_layer, matrices_of
from mtp_ops.hf.checkpoints import weights
from mtp_ops.hf.checkpoints.checkpoint import Checkpoint
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.drafters.base import Drafter, DrafterFormat, LoadDrafter, Wanted, loader_of
from mtp_ops.hf.drafters.shared_weights import write_drafter
from mtp_ops.hf.families import family_of, layer_windows, text_config
from mtp_ops.hf.models.gemma3 import RotaryByType
from mtp_ops.hf.models.gemma4 import Gemma4, last_with_own_kv
from mtp_ops.spec_decode.models import Assistant, Target

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_ORDERING = "masked_embedding.token_ordering"


class _ClusteredHead(nn.Module):
    """Scores only the tokens of the best clusters. The others get a logit of minus infinity."""

    def __init__(self, clusters: Any, weight: Tensor) -> None:
        super().__init__()
        # So few rows are read that a step's cost must not count the weight as a parameter.
        self.clusters, self._tables = clusters, (weight,)

    def forward(self, hidden: Tensor) -> Tensor:
        clusters, [weight] = self.clusters, self._tables
        best = clusters.centroids(hidden).topk(clusters.centroid_intermediate_top_k).indices
        tokens = clusters.token_ordering.view(clusters.num_centroids, -1)[best].flatten(-2)
        logits = (hidden[..., None, :] @ weight[tokens].mT)[..., 0, :]
        every = logits.new_full((*logits.shape[:-1], len(weight)), -torch.inf)
        return every.scatter(-1, tokens, logits)


class AssistantModule(Drafter):
    """Holds the parts of transformers' assistant. Its embedding serves only as its head."""

    kind, decoding_types = "Gemma 4 assistant", ("MTP",)

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        whole = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        self.config, self._rotary_class = config, type(whole.model.rotary_emb)
        self.model = nn.ModuleDict({"layers": whole.model.layers, "norm": whole.model.norm})
        self.pre_projection, self.post_projection = whole.pre_projection, whole.post_projection
        self.lm_head, self.masked_embedding = whole.lm_head, whole.masked_embedding

    def materialise(
        self, fill: weights.Fill, model: PreTrainedModel, quantization: str | None
    ) -> None:
        super().materialise(fill, model, quantization)
        if self.masked_embedding is not None and isinstance(fill, weights.Random):
            ordering = self.masked_embedding.token_ordering
            ordering.copy_(torch.arange(len(ordering), device=ordering.device))

    def check(self, model_config: PreTrainedConfig, config: SpeculativeConfig) -> None:
        if not isinstance(family_of(model_config), Gemma4):
            raise ValueError(f"a {self.kind} cannot draft for a {model_config.model_type} model")
        own, owners = self.config.text_config, last_with_own_kv(model_config)
        sizes = {
            "backbone_hidden_size": (self.config.backbone_hidden_size, model_config.hidden_size),
            "vocab_size": (own.vocab_size, model_config.vocab_size),
            "sliding_window": (own.sliding_window, model_config.sliding_window),
        }
        for index, kind in enumerate(own.layer_types):
            if kind not in owners:
                raise ValueError(f"the assistant reads a {kind} layer, but the model has none")
            pair = own.per_layer_config[index], model_config.per_layer_config[owners[kind]]
            for name in ("head_dim", "num_key_value_heads"):
                sizes[f"{name} in {kind} layers"] = getattr(pair[0], name), getattr(pair[1], name)
        for name, (given, needed) in sizes.items():
            if given != needed:
                raise ValueError(
                    f"the assistant was made for another model: its {name} is {given}, but this "
                    f"model needs {needed}"
                )

    def adapt(self, target: Target, model_config: PreTrainedConfig) -> Assistant:
        own, layers = self.config.text_config, self.model["layers"].children()
        # transformers' assistant sees one key more than the model does through the same window.
        windows = [window and window + 1 for window in layer_windows(own)]
        head, clusters = self.lm_head, self.masked_embedding
        return Assistant(
            embed=target.embed,
            rotary=RotaryByType(self._rotary_class(own).to(target.device)),
            # Under the model's config, these share keys and values as its own last layers would.
            layers=[
                adapt_layer(layer, model_config, window)
                for layer, window in zip(layers, windows, strict=True)
            ],
            norm=self.model["norm"],
            head=head if clusters is None else _ClusteredHead(clusters, head.weight),
            head_weights=matrices_of(head) if clusters is None else [],
            project_in=self.pre_projection,
            project_out=self.post_projection,
        )


def _is_declared_in(folder: Folder) -> bool:
    return folder.settings.get("model_type") in _MODEL_TYPES


def _blank(folder: Folder, wanted: Wanted) -> AssistantModule:
    config_class = CONFIG_MAPPING[folder.settings["model_type"]]
    config = folder.build_config(config_class, copy.deepcopy(folder.settings))
    family_of(config.text_config)
    vocabulary, clusters = config.text_config.vocab_size, config.num_centroids
    picked = config.centroid_intermediate_top_k
    if config.use_ordered_embeddings and (not 0 < picked <= clusters or vocabulary % clusters):
        raise ValueError(
            f"the assistant in {folder.source} cannot take the best {picked} of {clusters} equal "
            f"clusters of {vocabulary} tokens"
        )
    with torch.device("meta"):
        module = AssistantModule(config)
    module.check(text_config(wanted.model), wanted.config)
    return module


def _stored_name(head: str, name: str) -> str:
    return head if name == _HEAD else name


def _open(checkpoint: Checkpoint, wanted: Wanted) -> LoadDrafter:
    blank = _blank(checkpoint.folder, wanted)
    is_tied = blank.config.tie_word_embeddings and _HEAD not in checkpoint.weights
    head = _EMBEDDING if is_tied else _HEAD
    fill = weights.Stored(checkpoint, functools.partial(_stored_name, head))
    blanks = blank.state_dict()
    if (ordering := blanks.pop(_ORDERING, None)) is not None:
        _check_ordering(checkpoint, len(ordering))
    fill.check(
        "assistant", blanks, [n for n in checkpoint.weights if n not in (_EMBEDDING, _ORDERING)]
    )
    return loader_of(blank, fill)


def _check_ordering(checkpoint: Checkpoint, vocabulary: int) -> None:
    checkpoint.check_names("assistant", [_ORDERING], [])
    ids = checkpoint.integers(_ORDERING)
    if not torch.equal(ids.sort().values, torch.arange(vocabulary, device=ids.device)):
        raise ValueError(
            f"{_ORDERING} in {checkpoint.source} must list each of the {vocabulary} ids once"
        )


def _save(module: AssistantModule, folder: Path) -> None:
    settings = module.config.to_dict() | {"tie_word_embeddings": True}
    write_drafter(module, settings, folder, functools.partial(_stored_name, _EMBEDDING))


FORMAT = DrafterFormat(
    AssistantModule,
    lambda checkpoint: _is_declared_in(checkpoint.folder),
    _open,
    _is_declared_in,
    _blank,
    _save,
    has_own_model_type=True,
)
