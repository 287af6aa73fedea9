"""The example of an engine's own tree step."""

import runpy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from repository import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "slot_pools.py"))


@settings(max_examples=20)
@given(
    prompts=st.lists(
        st.lists(st.integers(0, 100), min_size=1, max_size=18), min_size=1, max_size=5
    ),
    slots=st.integers(1, 3),
)
def test_the_text_is_plain_decodings(device, prompts, slots):
    replies, steps = EXAMPLE["serve"](prompts, 10, slots, device)
    assert replies == [EXAMPLE["plain"](prompt, 10) for prompt in prompts]
    # Its drafter is always right on the last branch, if the draft inputs are.
    assert steps <= sum(-(-len(prompt) // EXAMPLE["CHUNK"]) + 3 for prompt in prompts)


def test_an_unfinished_prompt_fills_the_caches_and_nothing_else(device):
    engine, chunk = EXAMPLE["Engine"](2, device), EXAMPLE["Chunk"]
    engine.step([chunk(1, [5, 6, 7], 8), chunk(0, [9], -1)], [])
    assert (engine.lengths[:2].tolist(), engine.output_lens[:2].tolist()) == ([1, 3], [1, 0])
    assert not torch.cat([engine.tokens[1], engine.parents[1], engine.output[1]]).any()
    assert engine.cache[1, :3].all()
    assert torch.equal(engine.draft_cache[1, :3], engine.cache[1, :3])
