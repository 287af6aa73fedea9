"""DeepSeek-V3.2 and GLM-5.2 in the decoder, with texts well past the indexer's k."""

import json
import re

import mtp_by_hand
import pytest
import sparse_models
import torch
from checkpoints import PROMPTS, load, plain
from engines import Detour, Script, finish_by_replays, resumed_in
from quantized_models import load_as, parts_of
from safetensors.torch import save_file
from sparse_models import FAMILIES, LONG, config_of, folder_of, logprob_errors, texts
from transformers import AutoModelForCausalLM

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.layers.quantization.linear import QuantizedLinear
from mtp_ops.training.replies import Text
from mtp_ops.training.teacher import Teacher

COUNT = 12
ALL = [*PROMPTS, LONG]
TREE = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [1, 1], [1, 1, 0]]
DEEPSEEK, GLM = FAMILIES
DENSE = {"index_topk": 512}
# The kernels take these sizes, which are the releases' but for the numbers of heads and of picks.
RELEASED_SIZES = {
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
    "index_head_dim": 128, "index_n_heads": 32, "moe_intermediate_size": 32,
}  # fmt: skip

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.compat
@pytest.mark.parametrize(
    ("family", "k", "chunk"), [(DEEPSEEK, 6, 2048), (DEEPSEEK, 20, 7), (GLM, 6, 5), (GLM, 20, 2048)]
)
def test_text_and_logprobs_are_transformers(capturing, family, k, chunk):
    folder = folder_of(family, index_topk=k)
    decoder, expected = capturing(folder, chunk=chunk), texts(folder, ALL, COUNT)
    Script(decoder).follow(ALL, expected, wrong=0.3)
    result = decoder.generate(ALL, COUNT, logprobs=5)
    assert result.tokens == expected and result.stats.tokens_per_step > 1.5
    assert logprob_errors(folder, ALL, result).max() < 1e-4
    assert logprob_errors(folder_of(family, **DENSE), ALL, result).max() > 0.3


@every_family
def test_every_path_of_a_tree(capturing, family):
    """After the shortest prompt, a node has more than k entries before it, but sees fewer."""
    folder, prompts = folder_of(family), [PROMPTS[1], LONG]
    expected, decoder = texts(folder, prompts, COUNT), capturing(folder, eagle_choices=TREE)
    script = Detour(decoder, wander=False).follow(prompts, expected)
    for goal in range(len(TREE) + 1):
        script.goal.fill_(goal)
        result = decoder.generate(prompts, 8, record_trees=True, logprobs=3)
        assert result.tokens == [text[:8] for text in expected]
        assert result.trees[0][0].accepted_nodes[-1] == len(TREE) - goal
        assert logprob_errors(folder, prompts, result).max() < 1e-4


@every_family
def test_a_trees_drafts_are_as_by_hand(device, family):
    folder, tensors = sparse_models.release(family)
    module, prompts = mtp_by_hand.Module(config_of(family), tensors), [[8, 3], PROMPTS[2]]
    result = load(folder, device, eagle_choices=TREE).generate(prompts, 2, record_trees=True)
    for prompt, tokens, [tree] in zip(prompts, result.tokens, result.trees, strict=True):
        states = sparse_models.plain_model(folder).model(torch.tensor([prompt])).last_hidden_state
        paths, drafts = {(): (prompt[1:] + tokens[:1], states[0])}, []
        for *parent, rank in TREE:
            ids, states = paths[tuple(parent)]
            newest = module.forward(torch.tensor(ids), states)[-1:]
            drafts.append(int((newest @ module.head.T)[0].argsort(descending=True)[rank]))
            paths[*parent, rank] = [*ids, drafts[-1]], torch.cat([states, newest])
        assert list(tree.tokens[1:]) == drafts


@pytest.mark.parametrize(
    ("family", "drafting"),
    [(DEEPSEEK, {"use_mtp_vanilla": True}), (GLM, {"eagle_choices": TREE}), (GLM, {})],
)
def test_reused_prefixes_and_preemption(capturing, family, drafting):
    folder = folder_of(family)
    decoder = capturing(folder, chunk=24, max_cache_tokens=96, **drafting)
    first, again = (decoder.generate([LONG], COUNT, record_trees=True) for _ in range(2))
    assert first.tokens == again.tokens == texts(folder, [LONG], COUNT)
    assert first.trees == again.trees and again.stats.cached_prompt_tokens == 64

    resumed, prompts = resumed_in(decoder), [PROMPTS[0], PROMPTS[2][1:]]
    result = decoder.generate(prompts, 45, logprobs=3)
    assert resumed and logprob_errors(folder, prompts, result).max() < 1e-4


def test_as_its_own_draft_model(device):
    folder = folder_of(GLM)
    decoder = load(folder, device, decoding_type="DraftTarget", speculative_model=folder)
    result = decoder.generate([LONG], 13)
    assert result.tokens[0][:COUNT] == texts(folder, [LONG], COUNT)[0]
    assert result.stats.tokens_per_step == 4


@pytest.mark.parametrize("drafting", [{}, {"eagle_choices": TREE}])
def test_a_nan_in_a_wrong_draft_or_in_padding_reaches_no_other_token(capturing, drafting):
    folder, prompts = folder_of(GLM), [PROMPTS[0], PROMPTS[2], LONG[:40]]
    expected, decoder = texts(folder, prompts, COUNT), capturing(folder, **drafting)
    script = (Detour if drafting else Script)(decoder).follow(prompts, expected, wrong=0.3)
    used = {token for text in (*prompts, *expected) for token in text}
    unused = [token for token in range(96) if token not in used]
    drafted = script.texts[2, 40 : 40 + COUNT].tolist()
    assert 0 in unused and not used.issuperset(drafted)  # Padding has token 0.
    decoder.model.model.embed_tokens.weight[unused] = torch.nan
    assert decoder.generate(prompts, COUNT).tokens == expected


def test_an_indexers_key_that_is_not_finite_never_passes_for_text(device):
    decoder = load(folder_of(GLM), device)
    decoder.model.model.layers[3].self_attn.indexer.k_norm.bias[-1] = torch.inf
    with pytest.raises(RuntimeError, match=r"prompts\[0\] hold NaN or infinity"):
        decoder.generate([LONG], 1)


@pytest.mark.compat
@every_family
def test_a_model_that_transformers_loaded(device, family):
    folder = folder_of(family)
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    decoder = SpeculativeDecoder(model, SpeculativeConfig(max_draft_len=3), compile=False)
    assert decoder.mtp_modules[0].layer.self_attn.indexer is not None
    assert decoder.generate(ALL, COUNT).tokens == texts(folder, ALL, COUNT)
    assert [plain(model, LONG, COUNT)] == texts(folder, [LONG], COUNT)


def test_transformers_keeps_the_heads_weights_in_fp32_in_an_fp16_model(device):
    folder = folder_of(DEEPSEEK)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).to(device)
    assert model.model.layers[0].self_attn.indexer.weights_proj.weight.dtype == torch.float32
    ours = load(folder, device, dtype="fp16").model
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)
    result = SpeculativeDecoder(model, compile=False).generate([LONG], COUNT, logprobs=5)
    assert logprob_errors(folder, [LONG], result).median() < 0.01


def in_block_fp8(tensors):
    """Returns the tensors as DeepSeek stores them, and the floats that those stand for."""
    stored, floats = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if re.search(r"(?<!weights)(?<!eh)_proj|indexer\.w[qk]", name):
            scales = torch.empty([-(-size // 128) for size in weight.shape]).random_(-8, -5).exp2()
            spread = scales.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], floats[name] = scales, stored[name].float() * spread
    return stored, floats


BLOCK_FP8 = {
    "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}  # fmt: skip


def packed_in_indexers(decoder):
    parts = parts_of(decoder).named_modules()
    names = [name for name, part in parts if isinstance(part, QuantizedLinear)]
    return [name.rpartition(".")[2] for name in names if ".indexer." in name]


@every_family
def test_block_fp8_as_released(tmp_path, device, family):
    config, packed, twin = config_of(family), tmp_path / "packed", tmp_path / "floats"
    configs = config | {"quantization_config": BLOCK_FP8}, config
    both = in_block_fp8(sparse_models.release(family)[1])
    for folder, settings, tensors in zip((packed, twin), configs, both, strict=True):
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(settings))
    decoder = load(packed, device)
    assert packed_in_indexers(decoder) == ["wq_b", "wk"] * 3
    ours, floats = (d.generate([LONG], 6, record_trees=True) for d in (decoder, load(twin, device)))
    assert ours.tokens == texts(twin, [LONG], 6) and ours.trees == floats.trees


def test_random_weights_in_block_fp8(tmp_path, device):
    config = config_of(DEEPSEEK, quantization_config=BLOCK_FP8)
    (tmp_path / "config.json").write_text(json.dumps(config))
    decoder = load_as(None, tmp_path, device, load_format="dummy")
    assert packed_in_indexers(decoder) == ["wq_b", "wk"] * 3
    assert decoder.generate([LONG], 5).tokens == [plain(decoder.model, LONG, 5)]


@pytest.mark.filterwarnings("ignore:Steps will run")
@pytest.mark.parametrize("part", ["self_attn.indexer.weights_proj", "self_attn.o_proj", "mlp"])
def test_a_hook_on_a_part_runs(device, part):
    decoder = load(folder_of(GLM), device)
    decoder.model.model.layers[3].get_submodule(part).register_forward_hook(lambda _, x, y: -y)
    tokens = decoder.generate([LONG], COUNT).tokens
    assert tokens == [plain(decoder.model, LONG, COUNT)] != texts(folder_of(GLM), [LONG], COUNT)


@pytest.mark.parametrize("part", ["", "self_attn", "self_attn.indexer", "self_attn.kv_b_proj"])
def test_a_hook_that_would_be_skipped_is_refused(part):
    decoder = load(folder_of(DEEPSEEK))
    decoder.model.model.layers[1].get_submodule(part).register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=f"{part or 'sparse attention layer'} has a hook, which"):
        decoder.generate(PROMPTS, 1)


@pytest.mark.parametrize("part", ["self_attn", "self_attn.indexer"])
def test_a_patched_class_is_refused(monkeypatch, part):
    decoder = load(folder_of(DEEPSEEK))
    kind = type(decoder.model.model.layers[0].get_submodule(part))
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: None)
    with pytest.raises(ValueError, match=f"{part} has another class's forward"):
        decoder.generate(PROMPTS, 1)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (DEEPSEEK, {"indexer_rope_interleave": True}, "indexer_rope_interleave=False, got True"),
        (GLM, {"indexer_rope_interleave": False}, "indexer_rope_interleave=True, got False"),
        (DEEPSEEK, {"layer_types": ["full_attention"] * 2}, "layer_types has full_attention"),
        (GLM, {"indexer_types": ["shared"] + ["full"] * 4}, "the first layer needs an indexer"),
    ],
)
def test_refused_configs(tmp_path, family, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(config_of(family, **changes)))
    with pytest.raises(ValueError, match=message):
        load_as(None, tmp_path, load_format="dummy").generate(PROMPTS, 1)


def test_training_reads_the_states_of_layers_that_also_return_picks():
    model = sparse_models.plain_model(folder_of(GLM))
    lesson = Teacher(model, (1, 3), [Text(LONG, 4)]).lesson(0)
    states = model(torch.tensor([LONG]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(lesson.aux, (states[1], states[3]))


def compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.codegen_optional
@pytest.mark.parametrize("drafting", [{"eagle_choices": TREE}, {"adaptive_draft_len": True}])
def test_compiled_layers_pass_picks_on_for_any_batch(device, drafting):
    folder = folder_of(GLM)
    decoder, expected = load(folder, device, compile=True, **drafting), texts(folder, ALL, COUNT)
    script = (Detour if decoder.config.has_trees else Script)(decoder).follow(ALL, expected, 0.2)
    result = decoder.generate(ALL, COUNT, logprobs=3)
    assert result.tokens == expected and logprob_errors(folder, ALL, result).max() < 1e-4
    if decoder.config.has_trees:  # An adaptive length may come to a new one.
        before, prompts = compilations(), [LONG * 2, *ALL]
        script.follow(prompts, [[], *expected])
        assert decoder.generate(prompts, COUNT, logprobs=3).tokens[1:] == expected
        assert compilations() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "drafting"), [(DEEPSEEK, {}), (GLM, {"eagle_choices": TREE})], ids=FAMILIES
)
def test_bf16_at_the_released_sizes(device, family, drafting):
    """A GPU compiles and captures it. Rounding moves some picks, so the typical error counts."""
    folder, on_gpu = folder_of(family, **RELEASED_SIZES, index_topk=24), device == "cuda"
    decoder = load(
        folder, device, compile=on_gpu, dtype="bf16", chunk=64, enable_prefix_caching=False,
        **drafting,
    )  # fmt: skip
    prompts = [LONG, LONG[::-1], LONG[30:]]
    result = decoder.generate(prompts, COUNT, logprobs=5)
    dense = folder_of(family, **RELEASED_SIZES, **DENSE)
    errors = [logprob_errors(each, prompts, result).median() for each in (folder, dense)]
    assert errors[0] < errors[1] / 3
    stream = decoder.stream(prompts, COUNT, logprobs=5)
    finish_by_replays(decoder, stream) if on_gpu else list(stream)
    assert (stream.result.tokens, stream.result.logprobs) == (result.tokens, result.logprobs)
