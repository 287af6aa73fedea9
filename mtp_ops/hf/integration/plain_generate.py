"""Guards transformers' own ``generate`` on a tensor-parallel model.

Ranks add up their parts of each layer, which is right only while all run the same tokens.
"""

import functools
import weakref
from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

from mtp_ops.parallel.cpu_group import CpuGroup
from mtp_ops.runtime.checksum import checksum

_STAGE = "in model.generate"
_TENSOR_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


def guard(model: PreTrainedModel, cpu_group: CpuGroup) -> None:
    # Weakly, since a cycle would keep the weights until the next garbage collection.
    model.generate = functools.partial(_generate, weakref.ref(model), cpu_group)


def _generate(
    reference: "weakref.ref[Any]",
    cpu_group: CpuGroup,
    inputs: Tensor | None = None,
    generation_config: Any = None,
    logits_processor: list[Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (model := reference()) is None:
        raise ReferenceError("the sharded model is gone; keep it or its decoder in a variable")
    if not callable(kwargs.get("custom_generate")):
        with cpu_group.sharing_errors():
            if _samples(model, generation_config, kwargs):
                raise ValueError(
                    "the ranks of a tensor-parallel model would each draw other tokens; to sample, "
                    "pass custom_generate=decoder, or else pass do_sample=False"
                )
            given = {"inputs": inputs} | {name: kwargs.get(name) for name in _TENSOR_INPUTS}
            described = {name: _described(value) for name, value in given.items()}
        cpu_group.agree(_STAGE, described)
        same_text = functools.partial(_check_text, cpu_group)
        logits_processor = LogitsProcessorList([*(logits_processor or ()), same_text])
    return type(model).generate(model, inputs, generation_config, logits_processor, *args, **kwargs)


def _samples(model: Any, config: Any, kwargs: dict[str, Any]) -> bool:
    """A keyword overrides the given config, and the model's fills in what that leaves unset."""
    own = getattr(config, "do_sample", None)
    return bool(kwargs.get("do_sample", model.generation_config.do_sample if own is None else own))


def _described(tensor: Tensor | None) -> Any:
    return None if tensor is None else (list(tensor.shape), checksum([tensor]))


def _check_text(cpu_group: CpuGroup, input_ids: Tensor, scores: Tensor) -> Tensor:
    """Other settings or processors on one rank can lead it to other tokens."""
    cpu_group.agree(_STAGE, {"the text so far": _described(input_ids)})
    return scores
