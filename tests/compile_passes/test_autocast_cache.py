"""Inductor's caches do not give one autocast dtype's code to another."""

import pytest
import torch


@pytest.mark.filterwarnings("ignore:Nothing was fused or captured")
@pytest.mark.parametrize("gradients", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bf16_and_then_fp16(device, gradients):
    x = torch.randn(4, 8, device=device, requires_grad=gradients)

    def product(x):
        return x @ x.T

    compiled = torch.compile(product, backend="mtp")
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype), torch.set_grad_enabled(gradients):
            for _ in range(3):
                torch.testing.assert_close(result := compiled(x), product(x))
            if gradients:
                result.sum().backward()  # only now is the graph cached
