"""Files that are not ours to ship. Tests that need one skip when it is absent."""

import importlib.util
import itertools
import json
import os
import re
from pathlib import Path

import pytest
from repository import ROOT

SHARED = Path(os.environ.get("MTP_OPS_SHARED", ROOT.parent / "shared"))


def _find(*parts):
    path = SHARED.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"{path} is absent; set MTP_OPS_SHARED")
    return path


def tiny_checkpoint():
    spec = importlib.util.spec_from_file_location("tiny", _find("tools", "tiny_checkpoint.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def mtp_vectors(op):
    return _vectors("mtp_vectors.json", op)


def eagle_vectors(op):
    return _vectors("eagle_vectors.json", op)


def _vectors(file, op):
    """Other engines' cases for one op, as (inputs, expected)."""
    cases = json.loads(_find("vectors", file).read_text())
    chosen = [(case["inputs"], case["expected"]) for case in cases if case["op"] == op]
    assert chosen
    return chosen


def release_names():
    return sorted(path.parent.name for path in _find("releases").glob("*/config.json"))


def release(name, file):
    return _find("releases", name, file)


def expanded(pattern):
    """`{0..2}` is an inclusive range and `{a,b}` a list."""
    choices = []
    for index, part in enumerate(re.split("[{}]", pattern)):
        first, dots, last = part.partition("..")
        if index % 2 == 0:
            choices.append([part])
        else:
            choices.append(map(str, range(int(first), int(last) + 1)) if dots else part.split(","))
    return map("".join, itertools.product(*choices))
