"""vLLM needs a GPU, so the benchmark beside it is tried on a stand-in."""

import importlib
import sys
from types import SimpleNamespace

import pytest
from repository import ROOT


@pytest.fixture
def versus(monkeypatch):
    # Importing the real one would change a setting of Dynamo's for all later tests.
    monkeypatch.setitem(sys.modules, "timing", SimpleNamespace())
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("versus")


class CountingLLM:
    """Each call takes ten steps, and accepts the next of these numbers of drafts."""

    def __init__(self, *accepted):
        self.by_call, self.steps, self.accepted, self.events = iter(accepted), 0, 0, []

    def generate(self, prompts, limits):
        self.events.append("generate")
        self.steps, self.accepted = self.steps + 10, self.accepted + next(self.by_call)
        return [[0] * limit for limit in limits]

    def get_metrics(self):
        self.events.append("metrics")
        return [
            SimpleNamespace(name="vllm:spec_decode_num_drafts", value=self.steps),
            SimpleNamespace(name="vllm:spec_decode_num_accepted_tokens", value=self.accepted),
            SimpleNamespace(name="a histogram, which has no value"),
        ]


def engine_of(versus, llm):
    acceptance = versus.VllmAcceptance(llm)
    return versus.Engine("", llm.generate, acceptance.since_reset, acceptance.reset)


def test_vllms_acceptance_is_that_of_the_last_call(versus):
    engine = engine_of(versus, CountingLLM(0, 30, 10))
    for expected in (0, 3, 1):
        versus.milliseconds(engine, [[1]], [4])
        assert engine.accepted() == engine.accepted() == expected


def test_vllms_metrics_are_read_off_the_clock(versus, monkeypatch):
    llm = CountingLLM(0)
    clock = SimpleNamespace(perf_counter=lambda: llm.events.append("clock") or 0)
    monkeypatch.setattr(versus, "time", clock)
    versus.milliseconds(engine_of(versus, llm), [[1]], [4])
    assert llm.events == ["metrics", "clock", "generate", "clock"]


def test_a_model_without_a_cache_size_is_refused_before_any_job_starts(
    versus, monkeypatch, tmp_path, capsys
):
    out = tmp_path / "results"
    monkeypatch.setattr(sys, "argv", ["versus.py", str(out), "vllm:llama-3-8b:1x512"])
    with pytest.raises(SystemExit):
        versus.main()
    assert "llama-3-8b: add one to VLLM_CACHE_GIB" in capsys.readouterr().err
    assert not out.exists()
