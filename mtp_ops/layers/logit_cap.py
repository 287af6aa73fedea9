"""An LM head whose logits are capped softly, as Gemma's are."""

import torch
from torch import Tensor, nn


class CappedHead(nn.Module):
    """Gives ``cap * tanh(logits / cap)``, rounded to the logits' dtype after each of those steps.

    That rounding makes ties, which the lowest id wins. So the largest raw logit may not be the
    model's token, and this head has no fused argmax. NaN stays NaN.
    """

    def __init__(self, head: nn.Module, cap: float) -> None:
        super().__init__()
        self.head, self.cap = head, float(cap)

    def forward(self, hidden: Tensor) -> Tensor:
        return _cap_logits(self.head(hidden), self.cap)


# It is opaque, since Inductor would round only once, and has a tanh of its own.
@torch.library.custom_op("mtp_engine::cap_logits", mutates_args=())
def _cap_logits(logits: Tensor, cap: float) -> Tensor:
    return (logits.contiguous() / cap).tanh_().mul_(cap)


@_cap_logits.register_fake
def _(logits: Tensor, cap: float) -> Tensor:
    return logits.new_empty(logits.shape)
