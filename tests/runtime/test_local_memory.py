"""A harmless-looking edit can move a kernel's sums from registers to memory, with no warning."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

from mtp_ops.runtime import bindings

# A few spilled registers cost little. A tile's sums take 256 bytes.
MOST_STACK_BYTES = 128


def test_no_kernel_for_hopper_keeps_an_array_in_local_memory():
    triton = importlib.util.find_spec("triton")
    if triton is None or "90a" not in getattr(bindings.extension, "architectures", ""):
        pytest.skip("needs the kernels for sm_90a, and the cuobjdump that comes with Triton")
    tool = Path(triton.origin).parent / "backends/nvidia/bin/cuobjdump"
    command = [tool, "--dump-resource-usage", "-arch", "sm_90a", bindings.extension.__file__]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stacks = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage)
    assert len(stacks) > 100
    assert [name for name, size in stacks if int(size) > MOST_STACK_BYTES] == []
