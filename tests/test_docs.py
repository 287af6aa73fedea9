"""The code in docs/. A block that no test claims must list true signatures."""

import ast
import functools
import inspect
import json
import os
import re
import shutil
import typing
from types import SimpleNamespace
from unittest import mock

import gemmas
import pytest
import ranks
import releases
import torch
from blocks import block_drafter
from checkpoints import (
    PROMPTS,
    VOCABULARY,
    WIDTH,
    checkpoint,
    checkpoint_for_json,
    edited,
    greedy,
    load,
    plain,
)
from doc_pages import FENCE, PAGES, parameters
from eagles import eagle
from safetensors.torch import load_file
from servers import chat, chat_model, greedy_text, needs_server, serving
from test_readme import COMPILING, MODEL
from tiny_tokenizers import tokenizer_of
from transformers import AutoModelForCausalLM

import compile_passes
import mtp_ops
from mtp_ops import SpeculativeConfig, SpeculativeDecoder

LISTING = re.compile(r"(?:([\w, ]+) = )?([\w.]+)\(([^()]*)\)")
BLOCKS = [
    (page.name, code)
    for page in PAGES
    for language, code in FENCE.findall(page.read_text("utf-8"))
    if language.lower() in ("python", "py", "yaml", "yml")
]
QWEN, SEA, BREAD = "Qwen/Qwen3.5-9B", "The sea is salty because", "To bake bread,"
GIVEN = {
    "torch": torch,
    "mtp_ops": mtp_ops,
    "compile_passes": compile_passes,
    "SpeculativeConfig": SpeculativeConfig,
    "SpeculativeDecoder": SpeculativeDecoder,
}
CLAIMED = ["for level in range(depth):", "class Head(nn.Module):"]  # run by test_readme.py


def runs(phrase):
    """Gives a test, as `code`, each block that holds `phrase`."""
    CLAIMED.append(phrase)
    blocks = [pytest.param(code, id=page) for page, code in BLOCKS if phrase in code]
    return pytest.mark.parametrize("code", blocks)


def run(code, **names):
    """The names afterwards. `values` has the value of each statement that is only an expression.

    A block with an import must import all that it uses.
    """
    has_import = re.search(r"^(from|import) ", code, re.MULTILINE)
    names, values = ({} if has_import else GIVEN) | names, []
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Expr):
            values.append(eval(ast.unparse(statement), names))
        else:
            exec(ast.unparse(statement), names)
    return SimpleNamespace(**names, values=values)


def with_folders(code, folders):
    """Puts local folders in place of these hub names."""
    for name, folder in folders.items():
        assert f'"{name}"' in code
        code = code.replace(f'"{name}"', repr(str(folder)))
    return code


def replies(decoder, prompts, count):
    """transformers' own tokens, for strings and chats."""
    tokenizer = decoder.tokenizer
    rows = [
        tokenizer(each)
        if isinstance(each, str)
        else tokenizer.apply_chat_template(each, add_generation_prompt=True)
        for each in prompts
    ]
    return [plain(decoder.model, row["input_ids"], count) for row in rows]


def documented_head():
    """A small one, and its inputs."""
    head = run(COMPILING.partition("\ndevice =")[0]).Head(WIDTH, VOCABULARY)
    torch.nn.init.normal_(head.norm.weight)
    return head, torch.randint(VOCABULARY, (4,)), torch.randn(4, WIDTH)


@pytest.fixture
def eager():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def folder(tmp_path):
    """A checkpoint with an MTP head, a tokenizer and a chat template."""
    return chat_model(tmp_path / "model")


@pytest.fixture
def qwen(tmp_path):
    folder = shutil.copytree(releases.release("qwen3_5")[0], tmp_path / "qwen")
    tokenizer_of("bytes").save_pretrained(folder)
    return folder


@runs("mtp_ops.accelerate(writer.model)")
def test_a_pipeline_runs_the_decoder(code, eager, capsys):
    names = run(code.replace(MODEL, str(checkpoint_for_json())))
    text, tokens_per_step = capsys.readouterr().out.splitlines()
    assert "The sea is salty because" in text and float(tokens_per_step) >= 1
    assert "generate" not in vars(names.writer.model)


@needs_server
@runs("from openai import OpenAI")
def test_a_client_streams_a_reply(code, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = edited(chat_model(tmp_path), tmp_path, max_position_embeddings=128)
    with serving(load(folder), MODEL) as client:
        code = code.replace("http://127.0.0.1:8000/v1", str(client.base_url))
        assert ":8000" not in code
        run(code).client.close()
    assert greedy_text(folder, "Why is the sea salty?", 64) in capsys.readouterr().out


@runs("my_lib::attention")
def test_the_option_splits_the_graph(code):
    @torch.library.custom_op("my_lib::attention", mutates_args=())
    def attention(x: torch.Tensor) -> torch.Tensor:
        return x.softmax(-1)

    def model(x):
        return attention(x @ x) @ x

    attention.register_fake(torch.empty_like)
    (compiled,), x = run(code, model=model).values, torch.randn(4, 4)
    assert compile_passes.explain(compiled, x).pieces == 2
    torch.testing.assert_close(compiled(x), model(x))


@runs("-1 pads the short request")
def test_the_indexer_pads_the_short_request(code):
    assert (run(code).columns >= 0).sum(1).tolist() == [2048, 2048, 899, 900]


@runs("compile_passes.record()")
def test_calls_are_recorded(code):
    model = torch.compile(lambda logits: logits.argmax(-1), backend="mtp")
    names = run(code.replace("...", "model(torch.randn(2, 4096))"), model=model)
    assert names.report.fusions == {"argmax": 1}


@runs("ScreenedHead(model.lm_head.weight")
def test_the_three_ways_to_screen(code):
    model, ids, hidden = documented_head()
    model.model = SimpleNamespace(norm=model.norm)
    names = run(code, model=model, hidden=hidden)
    config, compiled = names.values
    assert torch.equal(names.tokens, model.lm_head(model.norm(hidden)).argmax(-1))
    assert compile_passes.explain(compiled, ids, hidden).screens == {"int8": 1}
    assert (config.draft_screen, config.verify_screen) == ("int4", "int8")


@runs("Why is the sky blue")
def test_a_string_and_a_chat_give_transformers_tokens(code, folder, eager):
    names = run(with_folders(code, {MODEL: folder}))
    assert names.result.tokens == replies(names.decoder, [SEA, names.chat], 32)


@runs("for new_ids in stream:")
def test_a_stream_adds_up_to_transformers_tokens(code, folder):
    shown = []
    names = run(code, decoder=load(folder), chat=chat(SEA), print=lambda *a: shown.append(a))
    assert [[token for ids, _ in shown for token in ids]] == replies(names.decoder, [chat(SEA)], 32)
    assert all(shown[-1][1].startswith(text) for _, text in shown)


@runs("repetition_penalty=1.1")
def test_each_prompt_gets_two_samples(code, folder, eager):
    result = run(with_folders(code, {MODEL: folder})).result
    assert len(set(result.texts)) == 4


@runs("result.top_logprobs[0]")
def test_sampling_gives_logprobs(code):
    chosen, best = run(code, decoder=load(checkpoint("llama")), prompts=PROMPTS).values
    assert [len(each) for each in best] == [2] * len(chosen) == [2] * 32


@runs("json_schema=schema")
def test_a_schema_gives_json(code):
    result = run(code, decoder=load(checkpoint_for_json())).result
    assert set(json.loads(result.texts[0])) <= {"red", "green"}


@runs("def no_repeats")
def test_a_function_is_a_processor(code):
    names = run(code, decoder=(decoder := load(checkpoint("llama"))), prompts=PROMPTS)
    expected = [plain(decoder.model, p, 32, logits_processor=[names.no_repeats]) for p in PROMPTS]
    assert names.result.tokens == expected != greedy(checkpoint("llama"), "cpu", 32)


@runs("progress=True")
def test_a_large_job_gives_transformers_tokens(code, folder, eager):
    names = run(with_folders(code, {MODEL: folder}))
    assert len(names.result.tokens) == 100
    assert names.result.tokens[::99] == replies(names.decoder, names.prompts[::99], 32)


@runs("cached_prompt_tokens")
def test_a_second_turn_reuses_the_first(code, folder):
    stats = run(code, decoder=load(folder)).stats
    assert (stats.cached_prompt_tokens, stats.prompt_tokens) == (32, 96)


@runs("first.close()")
def test_two_streams_take_turns(code):
    shown, expected = [], greedy(checkpoint("llama"), "cpu", 8)
    run(code, decoder=load(checkpoint("llama")), prompts=PROMPTS, print=lambda *a: shown.extend(a))
    [[first], second, [rest]] = shown
    assert second == [text[:1] for text in expected[1:]]
    assert first + rest == expected[0][: 1 + len(rest)]


@runs("mtp_ops.SpeculativeDecoder(model)")
def test_model_generate_runs_the_decoder(code, folder, eager):
    model = AutoModelForCausalLM.from_pretrained(folder)
    inputs = {"input_ids": torch.tensor(PROMPTS[:1])}
    names = run(code, model=model, inputs=inputs)
    assert names.decoder.last_stats.steps > 0
    assert torch.equal(names.sequences, model.generate(**inputs, max_new_tokens=32))


@runs(f'SpeculativeDecoder.from_pretrained("{QWEN}")')
def test_qwen_drafts_with_its_own_head(code, qwen, eager):
    names = run(with_folders(code, {QWEN: qwen}))
    assert names.decoder.config.decoding_type == "MTP"
    assert names.result.tokens == replies(names.decoder, [chat("Why is the sea salty?")], 32)


@runs("AutoModelForImageTextToText")
def test_an_image_gives_transformers_tokens(code, qwen, eager):
    ids = torch.tensor([[5, 90, releases.IMAGE_ID, 91, 3]])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == releases.IMAGE_ID).int()}
    inputs |= {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    names = run(with_folders(code, {QWEN: qwen}), inputs=inputs)
    assert torch.equal(names.sequences, names.model.generate(**inputs, max_new_tokens=32))


@runs("gemma-4-E2B-it-assistant")
def test_gemma_drafts_with_its_assistant(code, eager):
    name, folder = "google/gemma-4-E2B-it", gemmas.gemma("E2B")
    folders = {name: folder, f"{name}-assistant": gemmas.assistant("E2B", True)}
    decoder = run(with_folders(code, folders)).decoder
    assert decoder.mtp_modules[0].kind == "Gemma 4 assistant"
    assert decoder.generate(PROMPTS[:1], gemmas.COUNT, []).tokens == gemmas.texts(folder)[:1]


@runs('save_pretrained("my-int4")')
def test_a_quantised_model_is_saved_and_loaded(code, folder, tmp_path, monkeypatch, eager):
    monkeypatch.chdir(tmp_path)
    names = run(with_folders(code, {MODEL: folder}))
    assert names.decoder.model.model.layers[0].mlp.up_proj.scheme.startswith("uint4")
    assert names.result.tokens == replies(names.decoder, [SEA], 32)


@runs("PackedWeight.pack(matrix)")
def test_a_quantised_linear_is_that_of_its_floats(code):
    torch.testing.assert_close(
        *run(code, weight=torch.randn(24, 200), input=torch.randn(200)).values
    )


@runs("speculative_config:")
def test_the_options_file_is_read(code, tmp_path):
    path = tmp_path / "options.yaml"
    for drafts in (3, 5):  # 3 is also the default
        path.write_text(code.replace(": 3", f": {drafts}"))
        assert SpeculativeConfig.from_yaml(path) == SpeculativeConfig(max_draft_len=drafts)


@runs("record_trees=True")
def test_a_tree_is_drawn(code, qwen, eager, capsys):
    names = run(with_folders(code, {QWEN: qwen}))
    assert names.result.tokens == replies(names.decoder, [SEA], 32)
    drawing = capsys.readouterr().out
    assert (len(drawing.splitlines()), drawing[0]) == (32, "*")


@runs("SpeculativeConfig(eagle_choices=")
def test_the_tree_configs_give_transformers_tokens(code, eager):
    configs = run(with_folders(code, {"my-eagle3": eagle(3)})).values
    assert [config.num_nodes for config in configs] == [6, 41]
    for config in configs:
        decoder = SpeculativeDecoder.from_pretrained(checkpoint("llama"), config, device="cpu")
        assert decoder.generate(PROMPTS, 8).tokens == greedy(checkpoint("llama"), "cpu", 8)


@runs('decoding_type="DraftTarget"')
def test_a_small_model_drafts(code, folder, eager):
    small = checkpoint("qwen2", 0)
    names = run(with_folders(code, {"Qwen/Qwen3-8B": folder, "Qwen/Qwen3-0.6B": small}))
    assert (names.decoder.config.max_draft_len, names.decoder.config.adapts) == (5, True)
    assert names.result.tokens == replies(names.decoder, [SEA], 32)


@runs('SpeculativeConfig(decoding_type="NGram")')
def test_each_drafters_config_gives_transformers_tokens(code, eager):
    configs = run(with_folders(code, {"z-lab/Qwen3-8B-DFlash-b16": block_drafter()})).values
    for config, drafts in zip(configs, (4, 15, 7), strict=True):
        decoder = SpeculativeDecoder.from_pretrained(checkpoint("llama"), config, device="cpu")
        assert (decoder.config.max_draft_len, decoder.config.adapts) == (drafts, True)
        assert decoder.generate(PROMPTS, 8).tokens == greedy(checkpoint("llama"), "cpu", 8)


@runs("pytorch_model.bin")
def test_a_converted_drafter_loads(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = shutil.copytree(eagle(3), tmp_path / "my-eagle3") / "model.safetensors"
    tensors = load_file(eagle(3) / stored.name)
    strided = {name: tensor.t().contiguous().t() for name, tensor in tensors.items()}
    torch.save(strided, stored.with_name("pytorch_model.bin"))
    stored.unlink()
    run(code)
    torch.testing.assert_close(load_file(stored), tensors, rtol=0, atol=0)
    decoder = load(checkpoint("llama"), speculative_model="my-eagle3")
    assert decoder.generate(PROMPTS, 8).tokens == greedy(checkpoint("llama"), "cpu", 8)


@runs("DraftTree.from_choices(")
def test_the_draft_tree_has_the_values_in_the_comments(code):
    parents, paths = map(ast.literal_eval, re.findall(r"# ([^:\n]+)", code))
    assert run(code).values == [parents, paths]


def generate_on_a_rank(_, code, expected):
    os.environ["WORLD_SIZE"] = "2"
    no_gpu = mock.patch("torch.cuda.is_available", lambda: False)
    with no_gpu, torch.compiler.set_stance("force_eager"):
        names = run(code)
    assert names.decoder.model.lm_head.weight.shape == (VOCABULARY // 2, WIDTH)
    assert names.result.tokens == expected


@runs("init_device_mesh(")
def test_the_sharded_decoder_gives_transformers_tokens(code, folder):
    expected = replies(load(folder), [SEA, BREAD], 64)
    ranks.run(2, generate_on_a_rank, with_folders(code, {"Qwen/Qwen3-8B": folder}), expected)


def shard_on_a_rank(mesh, code):
    head, ids, hidden = documented_head()
    expected = head(ids, hidden)
    with compile_passes.record() as report:
        names = run(code, head=head, mesh=mesh, ids=ids, hidden=hidden)
    assert report.fusions == {"eh_proj": 1, "sharded_argmax": 1, "lm_head_argmax": 1}, report
    assert (len(head.eh_proj.weight), len(head.lm_head.weight)) == (WIDTH // 2, VOCABULARY // 2)
    assert torch.equal(names.tokens, expected)


@pytest.mark.codegen_optional
@runs("shard_head(head, mesh)")
def test_the_sharded_head_gives_one_devices_tokens(code):
    ranks.run(2, shard_on_a_rank, code)


@pytest.mark.parametrize("phrase", CLAIMED)
def test_each_phrase_claims_one_block(phrase):
    assert sum(phrase in code for _, code in BLOCKS) == 1


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page}-{code.partition('(')[0].split()[-1]}")
        for page, code in BLOCKS
        if not any(phrase in code for phrase in CLAIMED)
    ],
)
def test_any_other_block_lists_true_signatures(code):
    code = re.sub("#.*", "", code)
    assert not LISTING.sub("", code).strip(), "not a listing, so it needs a test with @runs"
    for results, name, listed in LISTING.findall(code):
        first, *rest = name.split(".")
        function = functools.reduce(getattr, rest, GIVEN[first])
        real = parameters(function)
        if first == "SpeculativeDecoder":  # its keyword-only options are in a table
            real = [each for each in real if each[1] < inspect.Parameter.KEYWORD_ONLY]
        assert parameters(eval(f"lambda {' '.join(listed.split())}: None", dict(GIVEN))) == real
        if "," in results:
            results, returned = results.split(", "), typing.get_type_hints(function)["return"]
            if hasattr(returned, "_fields"):
                assert tuple(results) == returned._fields
            else:
                assert len(results) == len(typing.get_args(returned))
