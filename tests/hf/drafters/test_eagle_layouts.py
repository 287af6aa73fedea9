"""Exports with misleading labels. A wrong layout costs only acceptance, so drafts are compared."""

import dataclasses

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, edited, load
from eagles import LAYERS, NaiveDrafter, eagle

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.drafters.base import Wanted
from mtp_ops.hf.drafters.eagle_weights import FORMAT, save_eagle

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
CHOICES = [[0] * depth + [rank] for depth in range(3) for rank in range(8)]
QKV = ("q_proj", "k_proj", "v_proj")
BIASES = (*QKV, "o_proj", "gate_proj", "up_proj", "down_proj")
HALF = {"partial_rotary_factor": 0.5}
NO_FC = {"use_aux_hidden_state": False}
OF_A_TARGET = {
    "model_type": "qwen3_next", "num_hidden_layers": 4, "num_experts": 8, "head_dim": None,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"], "attention_bias": True,
}  # fmt: skip
MROPE = {"mrope_section": [4, 6, 6]}

# What the drafter is, as arguments of `eagle`, and then what its config.json is changed to say.
EXPORTS = {
    "nested norm_before_fc": (
        {"norm_before_fc": True},
        {"norm_before_fc": None, "eagle_config": {"norm_before_fc": True}},
    ),
    "unlabelled norms": (
        {"norm_before_fc": True, "fc_norm": True},
        {"norm_before_fc": False, "fc_norm": False},
    ),
    "use_aux_norm": ({"fc_norm": True}, {"fc_norm": None, "use_aux_norm": True}),
    "labels without norms": ({}, {"norm_before_fc": True, "fc_norm": True, "use_aux_norm": True}),
    "return_hidden_post_norm": (
        {"norm_output": True},
        {"norm_output": None, "eagle_config": {"return_hidden_post_norm": True}},
    ),
    "nested norm_before_residual": (
        {"norm_before_residual": True},
        {"norm_before_residual": None, "eagle_config": {"norm_before_residual": True}},
    ),
    "no fc": (NO_FC, {"use_aux_hidden_state": None, "eagle_config": NO_FC}),
    "no fc, unlabelled": (NO_FC, {"use_aux_hidden_state": None, TAPS_KEY: None}),
    "an fc, though labelled without": ({}, {"eagle_config": NO_FC}),
    "eagle1 with norms": (
        {"version": 1, "extras": ("first_norm", "last_norm")},
        {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": NO_FC | {TAPS_KEY: []}},
    ),
    "llama, labelled qwen3": ({}, {"model_type": "qwen3"}),
    "llama, labelled qwen2": ({"version": 1}, {"model_type": "qwen2"}),
    "llama, labelled as its target": ({"layers": 2}, OF_A_TARGET),
    "llama, labelled llama4": (
        {},
        {"model_type": "llama4_text", "intermediate_size": 8, "intermediate_size_mlp": 48},
    ),
    "qwen3, labelled qwen3_moe": ({"extras": ("qk_norm",)}, {"model_type": "qwen3_moe"}),
    "qwen2, labelled mimo": ({"extras": QKV}, {"model_type": "mimo", "num_key_value_heads": None}),
    "unlabelled biases": ({"extras": BIASES}, {"attention_bias": False}),
    "partial rotary": (HALF, {}),
    "partial rotary, nested": (
        HALF | {"layers": 2, "extras": ("qk_norm",)},
        {"partial_rotary_factor": None, "rope_parameters": HALF},
    ),
    "partial rotary, eagle1": (HALF | {"version": 1, "extras": BIASES}, {}),
    "mrope": ({}, {"model_type": "qwen2_5_vl", "rope_scaling": MROPE | {"type": "mrope"}}),
    "partial mrope": (
        HALF,
        {
            "rope_theta": None,
            "rope_parameters": {"rope_theta": LAYERS["rope_theta"], "mrope_interleaved": True},
            "rope_scaling": MROPE | {"rope_type": "mrope"},
        },
    ),
    "taps out of order": ({}, {TAPS_KEY: [2, 0, 1]}),
    "layer_ids": ({}, {TAPS_KEY: None, "eagle_config": {"layer_ids": [1, 2, 0]}}),
}


def true_folder(export):
    return eagle(**{"version": 3} | EXPORTS[export][0])


@pytest.fixture(scope="module")
def model():
    return load(checkpoint("llama"), drafts=0).model


def decoder_with(model, drafter, **settings):
    config = SpeculativeConfig(speculative_model=drafter, eagle_choices=CHOICES, **settings)
    return SpeculativeDecoder(model, config, compile=False)


def check_drafts(decoder, naive):
    result = decoder.generate(PROMPTS[2:], 2, record_trees=True)
    root, *drafts = result.trees[0][0].tokens
    expected = []
    for _ in range(3):
        children = naive.children([*PROMPTS[2], root], expected[::8])
        expected += [token for _, token in children[:8]]
    assert drafts == expected


@pytest.mark.parametrize("export", EXPORTS)
def test_the_tensors_decide(tmp_path, model, export):
    folder = true_folder(export)
    decoder = decoder_with(model, edited(folder, tmp_path, **EXPORTS[export][1]))
    check_drafts(decoder, NaiveDrafter(model, folder))


@pytest.mark.slow
def test_a_partly_rotating_drafter_without_an_fc_compiles(device):
    folder = eagle(3, **HALF, **NO_FC)
    settings = {"speculative_model": folder, "eagle_choices": CHOICES}
    eager, compiled = (
        load(checkpoint("llama"), device, compile=compile, **settings).generate(
            PROMPTS[2:], 4, record_trees=True
        )
        for compile in (False, True)
    )
    assert len(eager.trees[0]) > 1  # the first tree comes from the prefill, which is not compiled
    assert compiled.trees == eager.trees


def test_sglangs_first_names_for_the_norms(tmp_path, model):
    def rename(tensors):
        for index, place in enumerate(("low", "mid", "high")):
            tensors[f"aux_norm_{place}.weight"] = tensors.pop(f"fc_norm.{index}.weight")

    folder = eagle(3, fc_norm=True)
    exported = edited(folder, tmp_path, rename, fc_norm=None, use_aux_norm=True)
    check_drafts(decoder_with(model, exported), NaiveDrafter(model, folder))


def test_target_layer_ids_count_outputs(tmp_path, model):
    """With no weight on the first tap, the other two show which layers they read."""

    def blank_first_tap(tensors):
        tensors["fc.weight"][:, : LAYERS["hidden_size"]] = 0

    def drop_first_tap(tensors):
        tensors["fc.weight"] = tensors["fc.weight"][:, LAYERS["hidden_size"] :].contiguous()

    labels = {TAPS_KEY: None, "target_layer_ids": [1, 0]}
    exported = edited(eagle(3), tmp_path / "two", drop_first_tap, **labels)
    naive = NaiveDrafter(model, edited(eagle(3), tmp_path / "three", blank_first_tap))
    check_drafts(decoder_with(model, exported), naive)


def described(module):
    layout = dataclasses.asdict(dataclasses.replace(module.layout, config=None))
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in module.state_dict().items()}
    return layout, module.layout.config.to_dict(), module.rotary_class, shapes


def blank_of(model, folder):
    wanted = Wanted(model, SpeculativeConfig(speculative_model=folder), lambda: None)
    return FORMAT.blank(Folder(str(folder), {}), wanted)


@pytest.mark.parametrize(
    "made",
    [
        {"version": 1, "layers": 2, "own_embedding": True},
        {"version": 1, "extras": ("first_norm", "last_norm", *QKV)},
        {"norm_before_fc": True, "fc_norm": True, "extras": BIASES},
        {"width": 32, "own_embedding": True, "norm_before_residual": True, "norm_output": True},
        HALF | {"layers": 2, "extras": ("qk_norm",)},
        NO_FC,
    ],
)
def test_a_saved_drafter_is_the_same(tmp_path, model, made):
    folder = eagle(**{"version": 3} | made)
    [module] = decoder_with(model, folder).mtp_modules
    save_eagle(module, tmp_path / "saved")
    decoder = decoder_with(model, tmp_path / "saved")
    [again] = decoder.mtp_modules
    assert described(again) == described(module)
    torch.testing.assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=0)
    check_drafts(decoder, NaiveDrafter(model, folder))


def test_the_callers_taps_are_saved(tmp_path, model):
    def drop_first_tap(tensors):
        tensors["fc.weight"] = tensors["fc.weight"][:, LAYERS["hidden_size"] :].contiguous()

    folder = edited(eagle(3), tmp_path / "two", drop_first_tap)
    [module] = decoder_with(model, folder, eagle3_layers_to_capture=[0, 1]).mtp_modules
    save_eagle(module, tmp_path / "saved")
    assert decoder_with(model, tmp_path / "saved").mtp_modules[0].layout.aux_layers == (1, 2)


@pytest.mark.parametrize(
    ("made", "labels"),
    [
        ({"version": 1, "layers": 2}, {"bias": True}),
        ({"version": 1, "extras": QKV}, {"bias": True, "model_type": "qwen2"}),
        ({}, {"draft_vocab_size": 40}),
        ({"fc_norm": True}, {"draft_vocab_size": 40, "fc_norm": None, "use_aux_norm": True}),
        ({"extras": BIASES}, {"draft_vocab_size": 40, "attention_bias": True, "mlp_bias": True}),
        ({"width": 32, "own_embedding": True}, {"draft_vocab_size": 40}),
        (
            HALF | {"extras": ("qk_norm",), "norm_before_fc": True},
            {"draft_vocab_size": 40, "model_type": "qwen3", "head_dim": 32},
        ),
        (
            NO_FC,
            {"draft_vocab_size": 40, "architectures": ["LlamaForCausalLMEagle3"], TAPS_KEY: None},
        ),
    ],
)
def test_a_config_alone_gives_the_layout(tmp_path, model, made, labels):
    folder = edited(eagle(**{"version": 3} | made), tmp_path / "export", **labels)
    [module] = decoder_with(model, folder).mtp_modules
    blank = blank_of(model, folder)
    assert all(tensor.is_meta for tensor in blank.state_dict().values())
    assert described(blank) == described(module)
    save_eagle(module, tmp_path / "saved")
    assert described(blank_of(model, tmp_path / "saved")) == described(module)


def test_a_config_alone_is_checked(tmp_path, model):
    with pytest.raises(ValueError, match=r"vocabulary \(vocab_size\) is 100"):
        blank_of(model, edited(eagle(3), tmp_path, vocab_size=100))
