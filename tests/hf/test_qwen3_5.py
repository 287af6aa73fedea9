"""What Qwen3.5 and Qwen3-Next add to a family: a multimodal wrapper, and the `mtp.` layout."""

import functools
import json

import pytest
import ranks
import releases
import torch
from checkpoints import PROMPTS, load, plain
from eagles import eagle
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.families import family_of

COUNT = 6
REAL = "Qwen/Qwen3.5-0.8B"
THREE_DRAFTS = SpeculativeConfig(max_draft_len=3)
ALL = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
DENSE = releases.CONFIGS["qwen3_5"]
dense_and_sparse = pytest.mark.parametrize(
    "family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)]
)


def own_decoder(family="qwen3_5", kind=AutoModelForImageTextToText):
    model = kind.from_pretrained(releases.release(family)[0])
    return SpeculativeDecoder(model, THREE_DRAFTS, compile=False)


def assert_same_weights(first, second):
    for pair in zip(*((d.model, *d.mtp_modules) for d in (first, second)), strict=True):
        torch.testing.assert_close(*(part.state_dict() for part in pair), rtol=0, atol=0)


@pytest.mark.compat
@dense_and_sparse
@pytest.mark.parametrize("kind", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_a_model_of_either_class_is_taken_and_saved(tmp_path, family, kind):
    decoder, loaded = own_decoder(family, kind), load(releases.release(family)[0])
    result = decoder.generate(PROMPTS, COUNT, record_trees=True)
    assert result.tokens == [plain(decoder.model, prompt, COUNT) for prompt in PROMPTS]
    assert result.trees == loaded.generate(PROMPTS, COUNT, record_trees=True).trees

    decoder.save_pretrained(tmp_path)
    assert_same_weights(load(tmp_path), loaded)
    again = SpeculativeDecoder(kind.from_pretrained(tmp_path), THREE_DRAFTS, compile=False)
    assert_same_weights(again, decoder)


@pytest.mark.compat
def test_the_wrappers_generate_runs_text_on_one_engine():
    """Without pixels, transformers embeds the ids of images and videos as it does any other."""
    decoder = own_decoder()
    ids = torch.tensor([[7, 7, 5, 9], [3, releases.IMAGE_ID, releases.VIDEO_ID, 4]])
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    inputs = {"input_ids": ids, "attention_mask": mask, "mm_token_type_ids": torch.zeros_like(ids)}
    engine = decoder._engine()
    expected = decoder.model.generate(**inputs, max_new_tokens=COUNT)
    ours = decoder.model.generate(**inputs, max_new_tokens=COUNT, custom_generate=decoder)
    assert torch.equal(ours, expected)
    assert decoder.generate(inputs, COUNT).tokens == expected[:, 4:].tolist()
    assert decoder._engine() is engine


@pytest.mark.parametrize("path", ["model", "model.language_model"])
def test_a_hook_between_the_wrapper_and_its_layers_is_refused(path):
    decoder = own_decoder()
    decoder.model.get_submodule(path).register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=f"model.{path} has a hook"):
        decoder.generate(PROMPTS, 1)


@pytest.mark.compat
@pytest.mark.codegen_optional
def test_one_compilation_of_the_rotary_serves_any_batch():
    model = load(releases.release("qwen3_5")[0], drafts=0).model
    rotary = torch.compile(
        family_of(model.config).parts(model).rotary, fullgraph=True, dynamic=True
    )
    for batch, stance in ((2, "default"), (3, "fail_on_recompile")):
        hidden, positions = torch.zeros(batch, 5, 64), torch.randint(99, (batch, 5))
        with torch.compiler.set_stance(stance):
            ours = rotary(hidden, positions)
        torch.testing.assert_close(ours, model.model.rotary_emb(hidden, positions.repeat(3, 1, 1)))


@dense_and_sparse
def test_fp32_tensors_among_bf16_ones_load_as_in_transformers(tmp_path, family):
    config = releases.CONFIGS[family]
    config = config | {"text_config": config["text_config"] | {"dtype": None}}
    tensors = releases.write(config, tmp_path, dtype=torch.bfloat16)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32, torch.bfloat16}
    for ours, theirs in ((None, torch.bfloat16), ("fp32", torch.float32)):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=theirs)
        state = load(tmp_path, dtype=ours).model.state_dict()
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)


def test_the_outer_config_may_give_the_tie_and_the_dtype(tmp_path):
    text = DENSE["text_config"] | {"tie_word_embeddings": False, "dtype": None}
    releases.write(DENSE, tmp_path)
    config = DENSE | {"text_config": text, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path).model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.dtype == torch.float16


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "text_config in .* must be a mapping, got None"),
        (DENSE["text_config"] | {"mtp_num_hidden_layers": 2}, "only one MTP module .* 'mtp.'"),
    ],
)
def test_faulty_configs_are_named(tmp_path, text, message):
    releases.write(DENSE, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(DENSE | {"text_config": text}))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_patched_mixer_is_refused_though_the_patch_copies_its_names(monkeypatch):
    decoder = own_decoder()
    kind = type(decoder.model.get_decoder().layers[0].linear_attn)
    original, unpatched = kind.forward, decoder.generate(PROMPTS[:1], COUNT).tokens
    monkeypatch.setattr(
        kind, "forward", functools.wraps(original)(lambda *a, **k: -original(*a, **k))
    )
    assert [plain(decoder.model, PROMPTS[0], COUNT)] != unpatched
    with pytest.raises(ValueError, match="linear_attn has another class's forward"):
        decoder.generate(PROMPTS[:1], COUNT)


def test_mtp_weights_of_another_model_get_a_warning():
    model = own_decoder().model
    model.get_decoder().norm.weight.add_(1)
    with pytest.warns(RuntimeWarning, match="whose model is not this one"):
        SpeculativeDecoder(model, THREE_DRAFTS, compile=False)


def test_an_eagle_drafters_fc_is_not_taken_for_an_mtp_modules():
    model = own_decoder().model
    config = SpeculativeConfig(max_draft_len=2, speculative_model=str(eagle(1)))
    decoder = SpeculativeDecoder(model, config, compile=False)
    assert decoder.generate(PROMPTS[:1], COUNT).tokens == [plain(model, PROMPTS[0], COUNT)]


def _on_ranks(mesh, folders):
    prompts = PROMPTS[mesh.get_local_rank() :: 2]
    for folder in folders:
        options = {"name_or_folder": folder, "compile": False, "device_mesh": mesh}
        expected = load(folder).generate(prompts, COUNT).tokens
        for shared in (False, True):
            config = SpeculativeConfig(enable_attention_dp=True, enable_lm_head_tp_in_adp=shared)
            decoder = SpeculativeDecoder.from_pretrained(config=config, **options)
            assert decoder.generate(prompts, COUNT).tokens == expected


@pytest.mark.slow
def test_all_run_data_parallel():
    folders = [releases.release(family)[0] for family in ALL]
    ranks.run(2, _on_ranks, folders)


@pytest.mark.slow
def test_the_real_model_gives_transformers_text_and_its_drafts_pass(device):
    """Random weights cannot show which state the module was trained on, but acceptance does."""
    try:
        model = AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32).to(device)
        tokenizer = AutoTokenizer.from_pretrained(REAL)
    except OSError as error:
        pytest.skip(f"{REAL} cannot be downloaded: {error}")
    questions = [
        "Write a Python function that tells whether a number is prime.",
        "A train goes 180 km in 2.5 hours. What is its mean speed? Show each step.",
        "Explain how a hash table works.",
    ]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    expected = [plain(model, prompt, 64, do_sample=False) for prompt in prompts]
    del model
    result = load(REAL, device, drafts=3, dtype="fp32").generate(prompts, 64)
    assert result.tokens == expected
    assert result.stats.tokens_per_step >= 2.3
