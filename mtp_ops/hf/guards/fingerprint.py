"""Tells whether a model has changed in a way that copies of its layers, or graphs, would miss."""

import itertools
import operator
from collections.abc import Iterable

from torch import Tensor, nn
from transformers import PreTrainedModel

from mtp_ops.hf.families import text_config
from mtp_ops.hf.guards.alterations import is_inert


class Fingerprint:
    """Covers the config, the parts with their classes, hooks and settings, and where weights lie.

    Left out are the weights' values, which copies and graphs read in place, and whatever lies
    outside the trunk and the head: ``generate`` sets attributes there, and none of it is called.
    """

    def __init__(self, model: PreTrainedModel, others: Iterable[nn.Module]) -> None:
        self._model, self._settings = model, _settings_of(model)
        # Live views, so that a check, which every call makes, need not walk the modules.
        self._views: list[Iterable[object]] = [
            holder._modules.values() for holder in (model, model.base_model)
        ]
        self._modules: list[nn.Module] = []
        # Training adds an inert hook to the embedding whenever it turns checkpointing on.
        embedding = set(model.get_input_embeddings().modules())
        self._embedding_views: list[Iterable[object]] = []
        for root in (model.get_decoder(), model.lm_head, *others):
            for module in root.modules():
                self._modules.append(module)
                values = vars(module).values()
                self._views.append(values)
                views = self._embedding_views if module in embedding else self._views
                views += [value.values() for value in values if isinstance(value, dict)]
                self._views += [value for value in values if isinstance(value, list)]
        # Held, so that a new object cannot take the identity of an old one.
        self._objects = self._current_objects()
        self.tensors = list({id(t): t for t in self._objects if isinstance(t, Tensor)}.values())
        self._places = self._current_places()

    def still_holds(self) -> bool:
        objects = self._current_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._current_places() == self._places
            and _settings_of(self._model) == self._settings
        )

    def _current_objects(self) -> list[object]:
        classes = [type(module) for module in self._modules]
        of_embedding = itertools.filterfalse(is_inert, itertools.chain(*self._embedding_views))
        forwards = (each.forward for each in classes)
        return [*itertools.chain(*self._views), *of_embedding, *classes, *forwards]

    def _current_places(self) -> list[object]:
        return [(tensor.data_ptr(), tensor.dtype) for tensor in self.tensors]


def _settings_of(model: PreTrainedModel) -> str:
    """As text, so that an edit inside a list or a dict shows too."""
    return repr(vars(text_config(model)))
