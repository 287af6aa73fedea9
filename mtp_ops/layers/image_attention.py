"""The masks of an image's tokens in a prefill. In some models they also see the later ones."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

# Under "within_window" a token also sees the later tokens of its image. Under "whole" it sees all
# of its image, even the part that lies before a sliding window.
InImages = Literal["causal", "within_window", "whole"]


def image_masks(
    images: Sequence[slice],
    chunks: list[tuple[slice, slice]],
    window: int | None,
    rule: str,
    device: torch.device,
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields each image's rows, the keys that it reads, and its mask ``[rows, keys]``.

    ``images`` has rows of packed prompts, and ``chunks`` each chunk's rows and keys.
    """
    for rows in images if rule != "causal" else ():
        queries, keys = next(chunk for chunk in chunks if rows.stop <= chunk[0].stop)
        count, stop = rows.stop - rows.start, keys.stop - (queries.stop - rows.stop)
        start = keys.start if window is None else max(keys.start, stop - count - window + 1)
        mask = torch.ones(count, stop - start, dtype=torch.bool, device=device)
        if window is not None:
            mask = mask.triu(stop - start - count - window + 1)
        if rule == "whole":
            mask[:, -count:] = True
        yield rows, slice(start, stop), mask
