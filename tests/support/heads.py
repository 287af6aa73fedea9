"""MTP heads as users write them, and a way to run them through the backend."""

import torch
from torch import nn

import compile_passes


class LlamaNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), eps

    def unit(self, x):
        x = x.to(torch.float32)
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * self.unit(x).to(x.dtype)


class GemmaNorm(LlamaNorm):
    def forward(self, x):
        return (self.unit(x) * (1.0 + self.weight.float())).type_as(x)


class OffsetLlamaNorm(LlamaNorm):
    def forward(self, x):
        return self.unit(x).to(x.dtype) * (self.weight + 1)


class NarrowOffsetNorm(LlamaNorm):
    def forward(self, x):
        return ((1 + self.weight) * self.unit(x)).to(x.dtype)


class FunctionalNorm(LlamaNorm):
    def forward(self, x):
        return nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)


class ProductNorm(LlamaNorm):
    def forward(self, x):
        variance = (x.float() * x.float()).mean(dim=x.dim() - 1, keepdim=True)
        return (x * (self.eps + variance).rsqrt()).to(x.dtype) * self.weight


class PowerNorm(LlamaNorm):
    def forward(self, x):
        mean_square = x.float().pow(2).mean(-1, keepdim=True) + self.eps
        return (x.float() * torch.pow(mean_square, -0.5) * self.weight.float()).type_as(x)


class TorchNorm(nn.RMSNorm):
    def __init__(self, width, eps):
        super().__init__(width, eps)
        nn.init.normal_(self.weight)


NORMS = [
    LlamaNorm,
    GemmaNorm,
    TorchNorm,
    OffsetLlamaNorm,
    NarrowOffsetNorm,
    FunctionalNorm,
    ProductNorm,
    PowerNorm,
]
WIDTH, VOCABULARY = 32, 130


class Head(nn.Module):
    """``forward`` is the usual head; tests build variants from the parts."""

    def __init__(self, norm=LlamaNorm, eps=(1e-6, 1e-6, 1e-6), bias=False, vocabulary=VOCABULARY):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, WIDTH)
        self.enorm, self.hnorm, self.norm = (norm(WIDTH, value) for value in eps)
        self.eh_proj = nn.Linear(2 * WIDTH, WIDTH, bias=bias)
        self.lm_head = nn.Linear(WIDTH, vocabulary, bias=bias)

    def stem(self, ids, hidden):
        return self.eh_proj(torch.cat([self.enorm(self.embed(ids)), self.hnorm(hidden)], -1))

    def logits(self, hidden):
        return self.lm_head(self.norm(hidden))

    def forward(self, ids, hidden):
        return self.logits(self.stem(ids, hidden)).argmax(-1)


def inputs(*leading, dtype=torch.float32, device="cpu"):
    ids = torch.randint(VOCABULARY, leading, device=device)
    return ids, torch.randn(*leading, WIDTH, device=device).to(dtype)


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="mtp", fullgraph=True, dynamic=dynamic, options=options)


def check(function, *args, dynamic=None, **options):
    """Assert eager's results on the plain, the captured and a replayed call; return the report."""
    ours = compiled(function, dynamic, **options)
    with compile_passes.record() as report:
        for _ in range(3):
            torch.testing.assert_close(ours(*args), function(*args))
    return report
