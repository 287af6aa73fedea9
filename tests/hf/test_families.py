"""What every model family must do. A new family needs only a config in releases.py."""

import itertools
import json
import math

import mtp_by_hand
import pytest
import releases
import shared_files
import torch
from checkpoints import PROMPTS, load, plain
from engines import Script, set_capture
from transformers import AutoModelForCausalLM, Qwen2Config

import compile_passes
from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.checkpoints import target
from mtp_ops.hf.families import families

COUNT, DRAFTS = 12, 3


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


RELEASED = [
    "MiMo-7B-Base",
    "GLM-4.7-Flash",
    "Qwen3.5-0.8B-Base",
    "DeepSeek-V3.2",
    "GLM-5.2",
    *map(slow, ["Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B", "Qwen3.8-27B", "Qwen3-Next-80B-A3B"]),
]
# The others have no MTP head, and test_gemma.py has them.
WITH_MTP = [name for name, family in families().items() if family.layouts]
every_family = pytest.mark.parametrize(
    "family", [slow(name) if name == "qwen3_5_moe_text" else name for name in WITH_MTP]
)


def transformers_model(folder, config, **options):
    if config["model_type"] == "mimo":  # which transformers knows only through remote code
        settings = {k: v for k, v in config.items() if k not in ("model_type", "auto_map")}
        options["config"] = Qwen2Config(**settings)
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def check_text_and_drafts(folder, config, tensors, device, compile):
    model, module = transformers_model(folder, config), mtp_by_hand.Module(config, tensors)
    expected = [plain(model, prompt, COUNT, eos_token_id=None) for prompt in PROMPTS]
    decoder = load(folder, device, DRAFTS, compile=compile, dtype="fp32")
    assert decoder.generate(PROMPTS, COUNT, []).tokens == expected

    # Drafts that mostly pass, so that steps commit every number of tokens.
    decoder = load(folder, device, DRAFTS, compile=compile, dtype="fp32")
    set_capture(decoder, False)  # or the device would be a step ahead of the stream
    script = Script(decoder).follow(PROMPTS, expected, wrong=0.25)
    stream, checked = decoder.stream(PROMPTS, COUNT, []), 0
    for _ in itertools.islice(stream, 1, None):
        for row, tokens in enumerate(stream.result.tokens):
            if len(tokens) < COUNT:
                text = PROMPTS[row] + tokens
                states = model.model(torch.tensor([text[:-1]])).last_hidden_state[0]
                assert script.real_drafts[row].tolist() == module.drafts(text, states, DRAFTS)
                checked += 1
    assert stream.result.tokens == expected
    assert checked >= 2 * len(PROMPTS)
    assert stream.result.stats.tokens_per_step > 1.5


@every_family
def test_text_is_transformers_and_drafts_are_as_by_hand(device, family):
    folder, tensors = releases.release(family)
    check_text_and_drafts(folder, releases.CONFIGS[family], tensors, device, compile=False)


@pytest.mark.parametrize("family", ["qwen3_5_moe", slow("qwen3_next")])
def test_mtp_experts_may_be_fused(tmp_path, family):
    config = releases.CONFIGS[family]
    tensors = releases.write(config, tmp_path, fused_mtp=True)
    check_text_and_drafts(tmp_path, config, tensors, "cpu", compile=False)


# The oldest Dynamo traces less of Python, so one step is compiled on it too.
COMPILED_MARKS = {"mimo": pytest.mark.compat}


@pytest.mark.codegen_optional
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=COMPILED_MARKS.get(name, pytest.mark.slow))
        for name in WITH_MTP
        if not name.endswith("_text")  # These load the same classes as their wrappers' folders.
    ],
)
def test_the_same_when_compiled(device, family):
    folder, tensors = releases.release(family)
    with compile_passes.record() as report:
        check_text_and_drafts(folder, releases.CONFIGS[family], tensors, device, compile=True)
    assert {"eh_proj", "lm_head_argmax"} <= report.fusions.keys()


@pytest.mark.compat
@every_family
def test_the_model_is_the_one_that_transformers_loads(family):
    folder, _ = releases.release(family)
    ours = load(folder, dtype="bf16").model
    theirs = transformers_model(folder, releases.CONFIGS[family], dtype=torch.bfloat16)
    ours.post_init()  # which must leave loaded weights alone
    assert (type(ours), ours.training) == (type(theirs), False)
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(ours)), dict(tensors(theirs)), rtol=0, atol=0)
    assert ours.generation_config.to_diff_dict() == theirs.generation_config.to_diff_dict()


@every_family
@pytest.mark.many_cases
def test_a_saved_decoder_loads_whole(tmp_path, family):
    folder, tensors = releases.release(family)
    decoder = load(folder)
    decoder.save_pretrained(tmp_path)
    again = load(tmp_path)
    for first, second in zip(*((d.model, *d.mtp_modules) for d in (decoder, again)), strict=True):
        torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert again.generate(PROMPTS, 5) == decoder.generate(PROMPTS, 5)
    # Other engines read the released names. Only the copies of the vocabulary are left out.
    config = releases.CONFIGS[family]
    prefix = releases.mtp_names(config).prefix
    copies = {f"{prefix}embed_tokens.weight", f"{prefix}shared_head.head.weight"}
    names = tensors.keys() - copies
    if families()[family].multimodal:
        # As transformers saves the text model: under the wrapper's names, with experts one by one.
        text = config.get("text_config", config) | {"model_type": "qwen3_5_text"}
        wrapped = releases.shapes_of(config | {"text_config": text})
        names = {name for name in wrapped if not name.startswith("model.visual.")}
    assert releases.names_in(tmp_path) == names
    theirs = transformers_model(tmp_path, {"model_type": None})
    torch.testing.assert_close(theirs.state_dict(), decoder.model.state_dict(), rtol=0, atol=0)


@every_family
def test_random_weights_from_the_config_alone(tmp_path, device, family):
    (tmp_path / "config.json").write_text(json.dumps(releases.CONFIGS[family]))
    state = torch.get_rng_state()
    first, second = (
        SpeculativeDecoder.from_pretrained(tmp_path, None, None, device, False, load_format="dummy")
        for _ in range(2)
    )
    assert torch.equal(torch.get_rng_state(), state)
    real = load(releases.release(family)[0])
    for parts in zip(*((d.model, *d.mtp_modules) for d in (first, second, real)), strict=True):
        random, repeated, stored = (dict(part.named_parameters()) for part in parts)
        torch.testing.assert_close(random, repeated, rtol=0, atol=0)
        assert {n: t.shape for n, t in random.items()} == {n: t.shape for n, t in stored.items()}
        assert all(0.01 < t.std() < 0.03 for t in random.values() if t.dim() > 1)
    assert first.generate(PROMPTS, 5).tokens == [plain(first.model, p, 5) for p in PROMPTS]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_config_at_a_tiny_size(tmp_path, name):
    config = json.loads(shared_files.release(name, "config.json").read_text())
    tiny, text = releases.text_of(releases.CONFIGS[config["model_type"]]), config
    if "text_config" in config:
        text, config["vision_config"] = config["text_config"], tiny["vision_config"]
    shrunk = {*releases.SIZES, "pad_token_id", "layer_types", "full_attention_interval"}
    shrunk |= {"indexer_types", "mlp_layer_types", "first_k_dense_replace", "n_group", "topk_group"}
    config.pop("quantization_config", None)  # These tensors are floats.
    text |= {key: tiny.get(key) for key in text.keys() & shrunk}
    tensors = releases.write(config, tmp_path, fused_mtp=name.startswith("Qwen3.6"))
    # The releases ask for bf16, in which a near tie could fall either way.
    text |= {key: "float32" for key in text.keys() & {"dtype", "torch_dtype"}}
    assert load(tmp_path).model.dtype == torch.bfloat16
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_text_and_drafts(tmp_path, config, tensors, "cpu", compile=False)


@pytest.mark.parametrize("release", ["GLM-4.7-Flash", "Qwen3.5-0.8B-Base", slow("Qwen3.5-35B-A3B")])
def test_released_tensors_pass_every_check(tmp_path, monkeypatch, release):
    """At full size, in a file that has a header and no data on disk."""
    header, end = {}, 0
    for line in shared_files.release(release, "tensors.tsv").read_text().splitlines()[1:]:
        pattern, dtype, shape = line.split("\t")
        for name in shared_files.expanded(pattern):
            start, end = end, end + math.prod(json.loads(shape)) * {"BF16": 2, "F32": 4}[dtype]
            header[name] = {
                "dtype": dtype,
                "shape": json.loads(shape),
                "data_offsets": [start, end],
            }
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    config = shared_files.release(release, "config.json").read_text()
    (tmp_path / "config.json").write_text(config)
    shapes = {name: tuple(entry["shape"]) for name, entry in header.items()}
    assert releases.shapes_of(json.loads(config)) == shapes

    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(target, "materialise", stop)
    with pytest.raises(InterruptedError):
        SpeculativeDecoder.from_pretrained(tmp_path, SpeculativeConfig(), device="cpu")
    (tmp_path / "model.safetensors").unlink()
