"""What users stored with a release opens whole.

stored/v1 was written by b79bad9: head/ by its training example, and options/ by `to_yaml`. The two
JSON files hold what that release then read from them. Never write any of these again.
"""

import hashlib
import json

import pytest
import torch
from repository import ROOT
from transformers import AutoTokenizer

from mtp_ops import SpeculativeConfig, SpeculativeDecoder

STORED = ROOT / "tests" / "stored" / "v1"
HEAD = json.loads((STORED / "head.json").read_bytes())
OPTIONS = json.loads((STORED / "options.json").read_bytes())


def digests(module):
    def digest(tensor):
        data = hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy().tobytes()).hexdigest()
        return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} {data[:16]}"

    return {name: digest(tensor) for name, tensor in module.state_dict().items()}


def opened(config=None, dtype=None):
    return SpeculativeDecoder.from_pretrained(STORED / "head", config, dtype, "cpu", compile=False)


def test_a_head_folder_gives_every_tensor():
    decoder = opened()
    assert digests(decoder.model) == HEAD["model"]
    assert [digests(module) for module in decoder.mtp_modules] == [HEAD["head"]]
    assert decoder.model.generation_config.eos_token_id == HEAD["eos_token_id"]
    tokenizer = AutoTokenizer.from_pretrained(STORED / "head")
    assert tokenizer(HEAD["texts"]).input_ids == HEAD["prompts"]


@pytest.mark.parametrize("drafter", [None, STORED / "head"], ids=["its own", "named"])
def test_a_head_folder_gives_the_same_tokens_and_drafts(drafter):
    config = SpeculativeConfig(max_draft_len=3, speculative_model=drafter)
    result = opened(config, torch.float32).generate(HEAD["prompts"], 20, record_trees=True)
    assert result.tokens == HEAD["tokens"]
    assert [[step.tokens[1:] for step in steps] for steps in result.trees] == HEAD["drafts"]
    assert result.stats.accepted_counts == HEAD["accepted_counts"]
    assert result.stats.steps == HEAD["steps"]


@pytest.mark.parametrize("name", OPTIONS)
def test_an_options_file_gives_every_value(name):
    """Later releases may add keys."""
    values = SpeculativeConfig.from_yaml(STORED / "options" / f"{name}.yaml").to_dict()
    assert {key: values[key] for key in OPTIONS[name]} == OPTIONS[name]
