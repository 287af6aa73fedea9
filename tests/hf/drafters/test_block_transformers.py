"""DFlash against the drafts that transformers' `generate` makes with the same weights."""

import pytest
from blocks import (
    BLOCK,
    MASK,
    THETA,
    UNEQUAL_PROMPTS,
    Meaning,
    block_drafter,
    drafts_by_step,
    layer_settings,
)
from checkpoints import VOCABULARY, checkpoint, plain
from releases import CONFIGS
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.generation import candidate_generator

from mtp_ops import SpeculativeConfig, SpeculativeDecoder

pytestmark = pytest.mark.compat
muse = pytest.importorskip("transformers.models.muse_glimmer_assistant")

OUTPUTS = [2, 0]
THEIR_NAMES = {
    "fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight",
}  # fmt: skip


def target_of(family):
    """It has more layers than are read, since transformers gives the last one's output normed."""
    sizes = {"num_hidden_layers": 4, "initializer_range": 0.2}
    config = AutoConfig.from_pretrained(checkpoint("llama"), **sizes)
    if family != "llama":
        sizes["layer_types"] = CONFIGS[family]["layer_types"] * 2
        config = AutoConfig.for_model(**CONFIGS[family] | sizes)
    return AutoModelForCausalLM.from_config(config).eval()


def their_drafter(folder, windows):
    sizes = layer_settings(Meaning("dflash", False, windows=windows))
    # Their two-way window also holds the keys that are exactly so far away.
    sizes["sliding_window"] = (sizes["sliding_window"] or 2) - 1
    del sizes["model_type"], sizes["rope_theta"]
    config = muse.MuseGlimmerAssistantConfig(
        **sizes, rope_parameters={"rope_type": "default", "rope_theta": THETA}, block_size=BLOCK,
        mask_token_id=MASK, target_layer_ids=OUTPUTS, bos_token_id=None, eos_token_id=None,
        pad_token_id=None,
    )  # fmt: skip
    theirs, tensors = (
        muse.MuseGlimmerAssistantModel(config),
        load_file(folder / "model.safetensors"),
    )
    theirs.load_state_dict({THEIR_NAMES.get(name, name): each for name, each in tensors.items()})
    return theirs.eval()


@pytest.mark.parametrize(
    ("family", "windows"),
    [
        ("llama", (7, None)),
        pytest.param("llama", (None, None), marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", (7, 7), marks=pytest.mark.slow),
    ],
)
def test_drafts_are_those_of_generate(monkeypatch, family, windows):
    folder = block_drafter(taps=tuple(i + 1 for i in OUTPUTS), windows=windows, causal=False)
    model, theirs = target_of(family), {}
    generator = candidate_generator.DFlashTokenCandidateGenerator
    get_candidates = generator.get_candidates

    def note_and_spoil(self, input_ids, **kwargs):
        """With no draft accepted, they draft after every token."""
        ids, logits = get_candidates(self, input_ids, **kwargs)
        [text], length = input_ids.tolist(), input_ids.shape[1]
        theirs[tuple(text)] = ids[0, length:].tolist()
        ids = ids.clone()
        ids[0, length:] = (model(input_ids).logits[0, -1].argmax() + 1) % VOCABULARY
        return ids, logits

    monkeypatch.setattr(generator, "get_candidates", note_and_spoil)
    assistant = their_drafter(folder, windows)
    for prompt in UNEQUAL_PROMPTS:
        try:
            plain(model, prompt, 20, assistant_model=assistant, speculation_type="dflash")
        except ValueError as error:
            if "not supported with stateful models" in str(error):
                pytest.skip("this transformers takes no drafts for a recurrent model")
            raise

    config = SpeculativeConfig(max_draft_len=BLOCK - 1, speculative_model=folder)
    for text, ours in drafts_by_step(SpeculativeDecoder(model, config, compile=False)):
        assert ours == theirs[tuple(text)], f"after {len(text)} tokens"
