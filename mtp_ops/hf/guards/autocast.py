"""Refuses an autocast that the decoder, which computes in the model's dtype, cannot stand in for.

Autocast rounds the inputs of some ops. Where the model's dtype holds every value of autocast's,
leaving that out gives the same function with no more rounding.
"""

from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

_FLOATS = torch.float32, torch.float16, torch.bfloat16


def check(model: PreTrainedModel, wrappers: Iterable[torch.autocast]) -> None:
    """``wrappers`` are entered by the model's ``forward``, within this thread's own autocast."""
    device = model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    for each in wrappers:
        if each.device == device:
            dtype = each.fast_dtype if each._enabled else None
    if dtype is None:
        return
    if torch.promote_types(model.dtype, dtype) != model.dtype:
        raise ValueError(
            f"autocast to {dtype} is on, but the decoder computes in the model's {model.dtype}, "
            f"which cannot hold all of its values; cast the model, or turn autocast off"
        )
    adapters = set(getattr(model, "peft_config", None) or ())
    for name, weight in model.named_parameters():
        path = name.split(".")
        # A peft adapter casts its own input, but peft's copy of a whole module does not.
        casts_input = not adapters.isdisjoint(path) and "modules_to_save" not in path
        is_other = weight.dtype in _FLOATS and weight.dtype != model.dtype
        if path[-1] == "weight" and is_other and not casts_input:
            raise ValueError(
                f"{name} is in {weight.dtype} and the model in {model.dtype}, and the decoder does "
                f"not apply the autocast that joins them; cast the model to one dtype"
            )
