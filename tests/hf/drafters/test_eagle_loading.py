"""EAGLE checkpoints: their spellings and their misfits."""

import pytest
import torch
from checkpoints import PROMPTS, VOCABULARY, WIDTH, checkpoint, edited, load
from eagles import DRAFT_VOCABULARY, LAYERS, eagle
from engines import runner_of
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import compile_passes
from mtp_ops import SpeculativeConfig, SpeculativeDecoder

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


def trees_of(drafter, **config):
    decoder = load(checkpoint("llama"), speculative_model=drafter, use_dynamic_tree=True, **config)
    return decoder.generate(PROMPTS, 4, record_trees=True).trees


def renamed(rename):
    def edit(tensors):
        for name in list(tensors):
            tensors[rename(name)] = tensors.pop(name)

    return edit


def put(name, tensor):
    return lambda tensors: tensors.update({name: tensor})


@pytest.mark.parametrize(
    ("edit", "settings"),
    [
        (renamed(lambda name: name.replace("midlayer.", "layers.0.")), {}),
        (renamed(lambda name: f"model.{name}"), {}),
        (lambda tensors: tensors.update(d2t=tensors["d2t"].int()), {"pad_token_id": 999}),
        (
            lambda tensors: tensors.pop("t2d"),
            {"transformer_layer_config": LAYERS, "hidden_size": 1},
        ),
    ],
)
def test_other_spellings_draft_the_same(tmp_path, edit, settings):
    assert trees_of(edited(eagle(3), tmp_path, edit, **settings)) == trees_of(eagle(3))


@pytest.mark.parametrize(
    ("settings", "config", "taps"),
    [
        ({TAPS_KEY: None}, {}, (2, 4, 6)),
        ({TAPS_KEY: [1, 9, 3]}, {}, (1, 3, 9)),
        ({TAPS_KEY: None, "target_layer_ids": [7, 0, 4]}, {}, (1, 5, 8)),
        ({TAPS_KEY: None, "eagle_config": {"layer_ids": [7, 0, 4]}}, {}, (0, 4, 7)),
        ({TAPS_KEY: [1, 5, 8], "target_layer_ids": [1, 5, 8]}, {}, (1, 5, 8)),
        ({TAPS_KEY: None, "eagle_config": {TAPS_KEY: [0, 2, 8]}}, {}, (1, 3, 9)),
        ({}, {"eagle3_layers_to_capture": [5, 1, 3]}, (2, 4, 6)),
    ],
)
def test_each_engines_way_to_count_taps(tmp_path, settings, config, taps):
    target = AutoConfig.from_pretrained(checkpoint("llama"), num_hidden_layers=9)
    drafter = edited(eagle(3), tmp_path, **settings)
    decoder = SpeculativeDecoder(
        AutoModelForCausalLM.from_config(target),
        SpeculativeConfig(speculative_model=drafter, **config),
    )
    assert runner_of(decoder).model.proposer.aux_layers == taps


@pytest.mark.compat
def test_a_loaded_drafter_keeps_its_taps():
    loaded = load(checkpoint("llama"), speculative_model=eagle(3))
    config = SpeculativeConfig(eagle3_layers_to_capture=[0, 1])
    with pytest.raises(ValueError, match=r"is \(0, 1\), but the drafter was loaded with"):
        SpeculativeDecoder(loaded.model, config, mtp_modules=loaded.mtp_modules)


def test_a_stored_copy_of_the_embedding_is_shared(tmp_path):
    table = load_file(checkpoint("llama") / "model.safetensors")["model.embed_tokens.weight"]
    folder = edited(eagle(1), tmp_path, put("embed_tokens.weight", table))
    [module] = load(checkpoint("llama"), speculative_model=folder).mtp_modules
    assert module.embed_tokens is None
    assert trees_of(folder) == trees_of(eagle(1))


@pytest.mark.slow
def test_a_reduced_head_is_fused_screened_and_mapped(device):
    config = {"speculative_model": eagle(3), "dtype": torch.bfloat16}
    decoder = load(checkpoint("llama"), device, 1, compile=True, draft_screen="int8", **config)
    [module], ids = decoder.mtp_modules, torch.arange(DRAFT_VOCABULARY, device=device)

    def check_drafts_come_from(row):
        module.lm_head.weight.zero_()[row : row + 2] = torch.tensor([[1], [-1]], device=device)
        [trees] = decoder.generate(PROMPTS[:1], 8, record_trees=True).trees
        drafts = {tree.tokens[1] for tree in trees}
        assert drafts
        assert drafts <= set((ids + module.d2t)[row : row + 2].tolist())

    with compile_passes.record() as report:
        check_drafts_come_from(2)
    assert set(report.screens) == {"int8"}
    check_drafts_come_from(17)  # the screen's copy must follow the write


def nothing(tensors):
    pass


@pytest.mark.parametrize(
    ("version", "edit", "settings", "message"),
    [
        (1, nothing, {"hidden_size": 32}, r"width \(hidden_size\) of 32, but the model's is 64"),
        (3, nothing, {"hidden_size": 32}, r"its width \(hidden_size\) is 32"),
        (3, nothing, {"target_hidden_size": 48}, r"width \(hidden_size\) of 48"),
        (
            1,
            nothing,
            {"vocab_size": 100},
            r"vocabulary \(vocab_size\) is 100, but the model's is 96",
        ),
        (3, put("t2d", torch.ones(99).bool()), {}, r"t2d .*\[99\], but the model's vocabulary"),
        (3, lambda t: t.pop("d2t"), {}, "no d2t, and its lm_head's vocabulary is 40"),
        (3, lambda t: t["d2t"].add_(VOCABULARY), {}, "outside the model's vocabulary of 96"),
        (3, lambda t: t.update(d2t=t["d2t"].float()), {}, "d2t .* must hold integers"),
        (3, lambda t: t.update(d2t=t["d2t"][1:]), {}, r"d2t .* has shape \[39\]"),
        (3, lambda t: t.pop("lm_head.weight"), {}, "lm_head.weight is missing"),
        (3, nothing, {TAPS_KEY: [0, 1, 3]}, r"aux layers are \[0, 1, 3\].* the model has 2 layers"),
        (3, nothing, {TAPS_KEY: None}, r"aux layers are \[-1, 1, 2\]"),
        (3, nothing, {TAPS_KEY: [0, 1]}, r"fc.weight .* with the aux layers \[0, 1\]"),
        (3, nothing, {TAPS_KEY: "1,2,0"}, "must be a list of layers"),
        (3, lambda t: t.pop("midlayer.mlp.up_proj.weight"), {}, r"missing .*mlp\.up_proj"),
        (3, lambda t: t.pop("fc.weight"), {}, r"missing .*fc\.weight"),
        (3, put("input_norm.weight", torch.ones(WIDTH)), {}, r"input_norm.weight .* needs \[192\]"),
        (1, put("input_norm.weight", torch.ones(3 * WIDTH)), {}, "no place for: input_norm"),
        (3, put("fc_norm.1.weight", torch.ones(WIDTH)), {}, r"missing .*fc_norm\.0"),
        (3, put("midlayer.self_attn.kv_b_proj.weight", torch.ones(1)), {}, "latent attention"),
        (3, put("midlayer.mlp.experts.0.up_proj.weight", torch.ones(1)), {}, "has experts"),
        (3, nothing, {"partial_rotary_factor": 0.1}, "partial_rotary_factor .* 32 channels"),
        (3, nothing, {"partial_rotary_factor": 2}, "partial_rotary_factor .* got 2"),
        (3, nothing, {"rope_scaling": {"type": "odd"}}, "rope_type in .* is unknown: 'odd'"),
        (3, nothing, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' changes"),
        (3, nothing, {"rope_parameters": {"full_attention": {}}}, "differ by the kind of layer"),
        (3, nothing, {TAPS_KEY: None, "target_layer_ids": 1}, "target_layer_ids must be a list"),
        (1, nothing, {"intermediate_size": 7}, r"gate_proj.weight .* the drafter's config needs"),
        (3, nothing, {"eagle_config": [1]}, "eagle_config must be a mapping"),
        (3, nothing, {"target_hidden_size": "64"}, "target_hidden_size in .* integer, got '64'"),
        (3, nothing, {TAPS_KEY: [0, "1"]}, "each of the aux layers .* integer"),
        (1, nothing, {"hidden_act": "nope"}, "hidden_act in .* is unknown: 'nope'"),
        (1, nothing, {"model_type": "gpt2", "num_attention_heads": None}, "num_attention_heads"),
        (
            3,
            nothing,
            {"speculators_model_type": "peagle"},
            "speculators' 'peagle'; only its 'eagle3'",
        ),
    ],
)
def test_misfits_are_named(tmp_path, version, edit, settings, message):
    with pytest.raises(ValueError, match=message):
        trees_of(edited(eagle(version), tmp_path, edit, **settings))


@pytest.mark.parametrize(
    ("drafter", "config", "message"),
    [
        (lambda: eagle(1), {"decoding_type": "eagle3"}, "holds EAGLE-1 or 2"),
        (lambda: checkpoint("llama"), {"decoding_type": "Eagle"}, "holds no EAGLE drafter"),
        (
            lambda: eagle(3, use_aux_hidden_state=False),
            {"eagle3_layers_to_capture": [0, 1]},
            "no fc.weight to merge them",
        ),
        (lambda: eagle(1), {"use_mtp_vanilla": True}, "without use_mtp_vanilla"),
        (lambda: eagle(3), {"eagle_choices": [[50]]}, "best 51 tokens, .* vocabulary has 40"),
    ],
)
def test_configs_that_do_not_suit_the_drafter(drafter, config, message):
    with pytest.raises(ValueError, match=message):
        load(checkpoint("llama"), speculative_model=drafter(), **config)
