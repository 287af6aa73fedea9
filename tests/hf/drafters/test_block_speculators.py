"""Block drafters against speculators' own checkpoints, and the pass that trains them."""

import functools

import pytest
import torch
from blocks import (
    BLOCK,
    MASK,
    RANK,
    SECOND,
    VARIANTS,
    Meaning,
    block_tensors,
    drafts_by_step,
    layer_settings,
)
from checkpoints import VOCABULARY, checkpoint, load
from eagles import DRAFT_VOCABULARY, inputs_of_layers
from releases import release
from safetensors.torch import load_file
from transformers import AutoConfig

pytestmark = pytest.mark.compat
models = pytest.importorskip("speculators.models", reason="pip install speculators")

CLASSES = {"dflash": "DFlash", "dspark": "DSpark", "dflash2": "DFlash2"}
OWN = {"dflash": {}, "dspark": {"markov_rank": RANK}, "dflash2": SECOND}
# Each has the settings of their config, and of its layers.
CASES = {
    "defaults": ({}, {}),
    "fill-in": ({"sample_from_anchor": False}, {"bias": True}),
    "shifted": ({"sample_from_anchor": True}, {}),
    "a window wider than the text": ({}, {"windows": (200, None)}),
    "causal window": ({"sliding_window_non_causal": False}, {"windows": (None, 7)}),
    "two-way window": ({"sliding_window_non_causal": True}, {"windows": (7, 7)}),
}


def their_drafter(variant, model, folder, settings, layers):
    """It writes the checkpoint. Their DFlash2 cannot have a smaller head."""
    rows = DRAFT_VOCABULARY if variant != "dflash2" and settings else VOCABULARY
    sizes = layer_settings(Meaning(variant, False, **layers)) | {"partial_rotary_factor": 0.5}
    config = getattr(models, f"{CLASSES[variant]}SpeculatorConfig")(
        transformer_layer_config=AutoConfig.for_model(**sizes, attn_implementation="eager"),
        draft_vocab_size=rows,
        aux_hidden_state_layer_ids=[1, 2],
        block_size=BLOCK,
        mask_token_id=MASK,
        **OWN[variant],
        **settings,
    )
    theirs = getattr(models, f"{CLASSES[variant]}DraftModel")(config).eval()
    theirs.embed_tokens.weight.copy_(model.get_input_embeddings().weight)
    theirs.lm_head.weight.copy_(model.lm_head.weight[:rows])
    theirs.save_pretrained(folder)
    shapes = {name: each.shape for name, each in load_file(folder / "model.safetensors").items()}
    theirs.load_state_dict(block_tensors(shapes), strict=False)
    theirs.save_pretrained(folder)
    # With these, each row's target is the position after which it predicts.
    theirs.verifier_norm = theirs.verifier_lm_head = torch.nn.Identity()
    for index in theirs.sliding_window_indices:
        narrow = functools.partial(from_each_row, theirs.sliding_window)
        theirs.layers[index].register_forward_pre_hook(narrow, with_kwargs=True)
    return theirs


def from_each_row(window, layer, args, kwargs):
    """Their trainer counts a window from the anchor. Engines count it from each row, as we do."""
    [positions] = kwargs["position_ids"]
    is_far = (positions[-BLOCK:, None] - positions).abs() >= window
    return args, kwargs | {"attention_mask": kwargs["attention_mask"].masked_fill(is_far, -1e9)}


def their_drafts(theirs, model, text):
    ids = torch.tensor([text + [0] * BLOCK])
    inputs, positions = inputs_of_layers(model, ids[0].tolist()), torch.arange(ids.shape[1])[None]
    states = torch.cat([inputs[tap] for tap in theirs.target_layer_ids], 1)[None]
    anchor = len(text) - 1
    with torch.compiler.set_stance("force_eager"):
        [hidden], [logits], after, *_ = theirs._backbone_forward(
            states, ids, positions == anchor, positions[..., None], ids * 0, max_anchors=1
        )
    first, drafts = after.flatten().tolist().index(anchor), [text[-1]]
    for state, scores in zip(hidden[first:], logits[first:], strict=True):
        previous, tokens = torch.tensor(drafts[-1]), torch.arange(len(scores))
        if hasattr(theirs, "markov_head"):
            scores += theirs.markov_head.block_bias(prev_token_ids=previous, hidden_states=state)
        if hasattr(theirs, "candidate_selector"):
            tokens, scores = theirs.candidate_selector.select(scores, state, previous)
        if theirs.t2d is not None:
            tokens = theirs.t2d.nonzero()[:, 0]
        drafts.append(int(tokens[scores.argmax()]))
    return drafts[1:]


def check_against_theirs(target, folder, variant, case):
    model = load(target, drafts=0).model
    theirs = their_drafter(variant, model, folder, *CASES[case])
    drafts = len(their_drafts(theirs, model, [1, 2]))
    for text, ours in drafts_by_step(load(target, drafts=drafts, speculative_model=folder)):
        assert ours == their_drafts(theirs, model, text), f"after {len(text)} tokens"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.many_cases
def test_with_a_dense_model(tmp_path, variant, case):
    check_against_theirs(checkpoint("llama"), tmp_path, variant, case)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.many_cases
def test_with_qwen3_5(tmp_path, variant):
    check_against_theirs(release("qwen3_5")[0], tmp_path, variant, "causal window")
