"""`mtp-ops bench`. No test depends on how long anything takes."""

import itertools
import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from checkpoints import checkpoint, edited, plain
from click.testing import CliRunner
from tiny_tokenizers import tokenizer_of
from transformers import AutoModelForCausalLM

from mtp_ops.bench import contenders
from mtp_ops.bench.report import COMPILED, DRAFTING, EAGER, PLAIN
from mtp_ops.cli import main
from mtp_ops.engine import capacity
from mtp_ops.hf.baseline import Baseline
from mtp_ops.hf.checkpoints import loading
from mtp_ops.runtime import bandwidth

COUNT = 6
TEXTS = ["the sea is salty because the rain is not " * 3, "a cat", "to bake bread"]
FROM_FILE = "--input", "in.jsonl"


@pytest.fixture(autouse=True)
def _in_a_folder_with_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bandwidth, "available_bytes", lambda _: 1 << 20)
    Path("in.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in TEXTS))


@pytest.fixture(scope="module")
def replies():
    model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    whole = [plain(model, tokenizer_of("spaces")(text).input_ids, COUNT) for text in TEXTS]
    stop = whole[1][2]
    return [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in whole]


@pytest.fixture(scope="module")
def model(tmp_path_factory, replies):
    """Its second reply stops early, and its own settings would give other text."""
    folder = tmp_path_factory.mktemp("model")
    edited(checkpoint("llama"), folder, max_position_embeddings=1 << 17)
    settings = {"eos_token_id": replies[1][-1], "do_sample": True, "repetition_penalty": 0.1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    tokenizer_of("spaces").save_pretrained(folder)
    return folder


@pytest.fixture
def timed(monkeypatch):
    """Has each contender's timed runs, during which nothing may compile."""
    found, fastest_runs = [], contenders.fastest_runs

    def spy(*arguments):
        with torch.compiler.set_stance("fail_on_recompile"):
            found.append(fastest_runs(*arguments))
        return found[-1]

    monkeypatch.setattr(contenders, "fastest_runs", spy)
    return found


def bench(model, *arguments, device="cpu"):
    common = ["bench", "--model", model, "--device", device, "--max-new-tokens", COUNT]
    common += ["--repeats", 1, "--no-compile"]
    return CliRunner().invoke(main, [*map(str, [*common, *arguments])], catch_exceptions=False)


def report_of(model, *arguments, device="cpu"):
    """Returns the JSON, its rows by name, and what was printed, on one line."""
    result = bench(model, *arguments, "--json", "out.json", device=device)
    assert result.exit_code == 0, result.stderr
    report = json.loads(Path("out.json").read_text())
    return report, {row["name"]: row for row in report["rows"]}, " ".join(result.stdout.split())


def replies_in(runs):
    return [reply for run in runs for reply in run.replies]


@pytest.mark.compat
def test_all_rows_write_the_same_replies_from_one_load(model, replies, timed, device, monkeypatch):
    loads, load = [], loading.load
    monkeypatch.setattr(loading, "load", lambda *given: loads.append(given) or load(*given))
    report, rows, text = report_of(model, *FROM_FILE, "--batch-size", 2, device=device)
    assert len(loads) == 1 and list(rows) == [EAGER, PLAIN, DRAFTING] and not report["failures"]
    assert list(map(replies_in, timed)) == [replies] * 3
    assert report["new_tokens"] == sum(map(len, replies)) < len(TEXTS) * COUNT
    assert [run.stats.cached_prompt_tokens for runs in timed[:2] for run in runs] == [0] * 4
    assert text.count("3 of 3") == 2 and "All rows give the same text" in text
    assert (torch.cuda.get_device_name() if device == "cuda" else "the CPU") in text


def test_the_figures_follow_from_the_clock(monkeypatch):
    """The model drafts for itself, so all drafts pass. A prefill takes 1 s, as do all its steps."""
    monkeypatch.setattr(contenders, "time_when_idle", lambda _: next(clock))
    monkeypatch.setattr(contenders, "perf_counter", (clock := itertools.count()).__next__)
    monkeypatch.setattr(bandwidth, "bytes_per_second", lambda _: 1e7)
    Path("in.jsonl").write_text(json.dumps({"text": TEXTS[0]}))
    drafter = "--speculative-model", edited(checkpoint("llama", 0), Path("drafter"))
    own = edited(checkpoint("llama", 0), Path("own"), max_position_embeddings=64)
    tokenizer_of("spaces").save_pretrained(own)
    report, rows, text = report_of(
        own, *FROM_FILE, *drafter, "--max-draft-len", 2, "--max-new-tokens", 7
    )
    assert report["acceptance"] == {
        "tokens_per_step": 3, "drafts_per_step": 2, "by_position": [1, 1]
    }  # fmt: skip
    assert "by position: 100% 100%" in text
    for name, steps in (EAGER, 6), (PLAIN, 6), (DRAFTING, 2):
        figures = [rows[name][key] for key in ("prefill_ms", "step_ms", "tokens_per_second")]
        assert figures == pytest.approx([1000, 1000 / steps, 7 / 2])
    assert rows[DRAFTING]["floor_share"] == pytest.approx(rows[DRAFTING]["step_bytes"] / 1e7 / 0.5)


def test_a_difference_is_named_with_its_gap(model, replies, monkeypatch):
    generate, other = Baseline.generate, (replies[2][1] + 1) % 96
    prompt = tokenizer_of("spaces")(TEXTS[2]).input_ids

    def astray(self, prompts, *arguments):
        [reply] = generate(self, prompts, *arguments)
        return [[reply[0], other, *reply[2:]] if prompts == [prompt] else reply]

    monkeypatch.setattr(Baseline, "generate", astray)
    _, rows, text = report_of(model, *FROM_FILE)
    ids = torch.tensor([prompt + replies[2][:1]])
    logits = AutoModelForCausalLM.from_pretrained(model)(ids).logits[0, -1]
    gap = pytest.approx((logits.max() - logits[other]).item(), abs=1e-4)
    expected = {"prompt": "line 3 of in.jsonl", "token": 2, "logit_gap": gap}
    assert rows[PLAIN]["differences"] == rows[DRAFTING]["differences"] == [expected]
    assert "2 of 3" in text and "line 3 of in.jsonl, token 2" in text and "All rows" not in text


def test_a_row_that_fails_costs_no_other(model, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(Baseline, "generate", fail)
    report, rows, text = report_of(model, "--max-new-tokens", 2)
    assert list(rows) == [PLAIN, DRAFTING] and report["baseline"] == PLAIN
    assert report["prompts"] == 4
    assert "Not measured: transformers (OutOfMemoryError: no room)" in text


def test_dummy_weights_need_only_a_config_and_give_only_times(device, timed):
    Path("shape").mkdir()
    Path("shape/config.json").write_bytes((checkpoint("llama") / "config.json").read_bytes())
    sizes = "--batch-size", 2, "--prompt-tokens", 9
    report, rows, text = report_of("shape", "--dummy", *sizes, "--chart", "c.PNG", device=device)
    assert (report["prompt_tokens"], report["new_tokens"]) == (18, 2 * COUNT)
    assert timed[1][0].stats.drafts_per_step == 3 and not report["failures"]
    assert rows[DRAFTING]["step_bytes"] > rows[PLAIN]["step_bytes"]
    assert report["acceptance"] is rows[DRAFTING]["tokens_per_second"] is None
    assert "mean nothing" in text and "step ms" in text and "tokens/s" not in text
    assert Path("c.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_models_name_stays_text(model):
    name = "$\\x$ <b>&\x1b[2J"
    Path(name).symlink_to(model)
    _, _, text = report_of(name, *FROM_FILE, "--max-new-tokens", 2, "--chart", "chart.svg")
    shown = name.replace("\x1b", "\\x1b")
    labels = list(ElementTree.parse("chart.svg").getroot().itertext())
    assert text.startswith(shown) and any(label.startswith(shown) for label in labels)
    assert {EAGER, PLAIN, DRAFTING, "Floor", "Position of the draft"} <= set(labels)


@pytest.mark.slow
def test_compiling_is_off_the_clock(model, replies, timed, device, monkeypatch):
    captures, begin, spy = [], torch.cuda.CUDAGraph.capture_begin, contenders.fastest_runs

    def noting(*arguments, **options):
        captures.append(arguments)
        return begin(*arguments, **options)

    def watched(*arguments):
        with monkeypatch.context() as patches:
            patches.setattr(torch.cuda.CUDAGraph, "capture_begin", noting)
            return spy(*arguments)

    monkeypatch.setattr(contenders, "fastest_runs", watched)
    report, rows, _ = report_of(model, *FROM_FILE, "--compile", "--batch-size", 2, device=device)
    assert not report["failures"] and not captures
    assert list(map(replies_in, timed)) == [replies] * 4
    assert max(rows[EAGER]["speedup"], rows[COMPILED]["speedup"]) == 1


def test_bad_input_is_refused_before_the_weights_load(model, monkeypatch):
    monkeypatch.delattr(loading, "load")
    monkeypatch.setitem(sys.modules, "mtp_ops.bench.chart", None)
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": " "}')
    for arguments, message in [
        (("--input", "bad.jsonl"), "line 2 of bad.jsonl has a blank prompt"),
        (("--json", "in.jsonl"), "in.jsonl exists"),
        (("--json", "-"), "must be a file"),
        (("--chart", "absent/chart.png"), "absent is no folder"),
        (("--chart", "chart.txt"), "must end in one of .png"),
        (("--chart", "a.svg", "--json", "./a.svg"), "the same file"),
        (("--chart", "chart.svg"), "pip install 'mtp-ops[chart]'"),
        (("--prompt-tokens", 8), "is for random prompts"),
        (("--model", checkpoint("llama")), "has no tokenizer"),
        (("--model", "."), "has no config.json"),
    ]:
        result = bench(model, *arguments)
        assert result.exit_code and message in result.stderr
    assert sorted(os.listdir()) == ["bad.jsonl", "in.jsonl"]


def test_a_prompt_that_cannot_fit_is_named_by_its_line(model, monkeypatch):
    monkeypatch.setattr(capacity, "available_bytes", lambda _: 1_000_000)
    Path("in.jsonl").write_text(f'{{"text": "a"}}\n\n{json.dumps({"text": "a cat " * 3000})}')
    assert "line 3 of in.jsonl has" in bench(model, *FROM_FILE).stderr


def test_a_prompt_must_leave_room_in_the_context(model):
    short = edited(model, Path("short"), max_position_embeddings=4)
    tokenizer_of("spaces").save_pretrained(short)
    message = bench(short, *FROM_FILE).stderr
    assert "line 1 of in.jsonl has" in message and "the context of 4" in message


def test_a_missing_model_is_not_taken_for_a_missing_tokenizer(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "no folder nope" in bench("nope").stderr
