import inspect
import re
import subprocess
import sys

import pytest
import surface
import torch

import mtp_ops

pytestmark = pytest.mark.compat


def test_the_public_surface_is_as_pinned():
    """A change that breaks a release's line needs an upgrade step in CHANGELOG.md."""
    assert list(surface.lines()) == surface.PINNED.read_text().splitlines()


def test_the_import_alone_registers_every_op():
    names = re.findall(r"^mtp::(\w+)", surface.PINNED.read_text(), re.MULTILINE)
    code = f"import mtp_ops, torch; [getattr(torch.ops.mtp, name) for name in {names}]"
    assert names and subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_function_and_its_op_have_the_same_defaults():
    names = [name for name in mtp_ops.__all__ if hasattr(torch.ops.mtp, name)]
    assert "sample_targets" in names
    for name in names:
        parameters = inspect.signature(getattr(mtp_ops, name)).parameters
        for argument in getattr(torch.ops.mtp, name).default._schema.arguments:
            if argument.has_default_value() and argument.name in parameters:
                assert parameters[argument.name].default == argument.default_value, name
