"""Takes the padding out of a tokenizer's output, and refuses padding that comes with no mask."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel

from mtp_ops.engine.arguments import listed
from mtp_ops.engine.request import Request
from mtp_ops.hf.families import text_config
from mtp_ops.hf.requests.images import TYPE_IDS

_KINDS = ("pad", "eos", "bos")
_REMEDY = (
    "Pass the tokenizer's whole output, which has the attention_mask, or tokenize without padding. "
    'If those ids are text, pass {"input_ids": ids, "attention_mask": ones}'
)


def with_full_mask(rows: Sequence[list[int]]) -> dict[str, Any]:
    """Returns prompts whose mask tells the decoder that no id is padding."""
    return {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}


def has_mask(prompts: object) -> bool:
    return isinstance(prompts, Mapping) and prompts.get("attention_mask") is not None


def unpadded(prompts: object) -> object:
    """The ids that a tokenizer's output marks as text, as a batch. Other input is left as it is."""
    if not isinstance(prompts, Mapping):
        return prompts
    if "input_ids" not in prompts:
        raise ValueError(f"prompts has no input_ids, only {', '.join(map(repr, prompts))}")
    # Some tokenizers and processors add type ids, which none of our families reads for text.
    known = {"input_ids", "attention_mask", *TYPE_IDS}
    if unknown := [name for name in prompts if name not in known and prompts[name] is not None]:
        raise ValueError(
            f"prompts has {', '.join(map(repr, unknown))}, but the decoder reads only input_ids "
            f"and attention_mask. Images go to model.generate(..., custom_generate=decoder)"
        )
    rows = _batch(prompts["input_ids"])
    if not has_mask(prompts):
        return rows
    masks = _batch(prompts["attention_mask"])
    if _shape(masks) != _shape(rows) or None in _shape(rows):
        raise ValueError("attention_mask and input_ids must be rows of the same lengths")
    return [_text(f"prompts[{i}]", row, masks[i]) for i, row in enumerate(rows)]


def refuse_padding(requests: Sequence[Request], model: PreTrainedModel) -> None:
    """Raises ValueError for what is plainly padding: a run of a filler at either end of a prompt.

    How long the run must be depends on what else that id can mean.
    """
    pads, stops, beginnings = (_ids_named(f"{kind}_token_id", model) for kind in _KINDS)
    never_text = pads - stops - beginnings if beginnings else set()
    # Tokenizers are often told to pad with these, which the model's config does not show.
    borrowed = {0, *beginnings, *(stop for request in requests for stop in request.stop_ids)}
    prompts = [request.tokens for request in requests]
    same_length = len({len(prompt) for prompt in prompts}) == 1
    for filler, from_end in itertools.product(pads | stops | borrowed, (False, True)):
        runs = [_leading(reversed(prompt) if from_end else prompt, filler) for prompt in prompts]
        if filler in pads | stops:
            least = 1 if same_length and (filler in never_text or 0 in runs) else 2
        elif same_length and len(set(runs)) > 1:
            least = 2
        else:
            continue
        for index, run in enumerate(runs):
            if least <= run < len(prompts[index]):
                name = f"prompts[{requests[index].prompt_index}]"
                raise ValueError(f"{name} is padded with id {filler}. {_REMEDY}")


def _ids_named(setting: str, model: PreTrainedModel) -> set[int]:
    owners = model.generation_config, text_config(model)
    values = [listed(getattr(owner, setting, None)) for owner in owners]
    return {i for value in values for i in (value if isinstance(value, list) else [value])} - {None}


def _leading(ids: Iterable[int], filler: int) -> int:
    return sum(1 for _ in itertools.takewhile(lambda token: token == filler, ids))


def _batch(rows: object) -> list[Any]:
    """A tokenizer gives a single text's ids without a batch dimension."""
    items = listed(rows)
    items = [listed(item) for item in items] if isinstance(items, list) else [items]
    return items if not items or isinstance(items[0], list) else [items]


def _shape(rows: list[Any]) -> list[int | None]:
    return [len(row) if isinstance(row, list) else None for row in rows]


def _text(name: str, ids: list[Any], mask: list[Any]) -> list[Any]:
    """The row without its padding, which may be on either side."""
    if any(flag not in (0, 1) for flag in mask):
        raise ValueError(f"the attention_mask of {name} must hold only 0 and 1")
    return list(itertools.compress(ids, mask))
