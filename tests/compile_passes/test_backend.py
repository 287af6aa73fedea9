"""Options, gradients, the report and the caches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
from heads import Head, check, compiled, inputs
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config as inductor_config

import compile_passes
from mtp_ops.runtime import availability, bindings

pytestmark = pytest.mark.codegen_optional

BOTH = {"eh_proj": 1, "lm_head_argmax": 1}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cudagraph": False}, ValueError, "unknown option 'cudagraph' .did you mean 'cudagraphs'"),
        ({"fusions": ["ehproj"]}, ValueError, "unknown fusion 'ehproj'"),
        ({"fusions": "eh_proj"}, TypeError, "fusions must be a list, got 'eh_proj'"),
        ({"cudagraphs": "no"}, TypeError, "cudagraphs must be of type bool, got 'no'"),
        ({"max_captures": -1}, ValueError, "max_captures must not be negative, got -1"),
        ({"max_captures": True}, TypeError, "max_captures must be of type int, got True"),
        ({"split_ops": ["no::such"]}, ValueError, "split_ops names 'no::such'"),
        ({"split_ops": ["attention"]}, ValueError, "split_ops names 'attention'"),
        ({"split_ops": [3]}, ValueError, "split_ops names 3"),
        ({"epilogue_fusion": "yes"}, TypeError, "epilogue_fusion must be of type bool"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        compile_passes.explain(torch.sin, torch.ones(1), options=options)
    with pytest.raises(BackendCompilerFailed, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


@pytest.mark.codegen
def test_modes():
    head, arguments = Head(), inputs(3)
    with pytest.raises(BackendCompilerFailed, match="unknown mode 'fastest'"):
        torch.compile(head, backend="mtp", mode="fastest")(*arguments)
    for mode in ("reduce-overhead", "max-autotune-no-cudagraphs"):
        ours = torch.compile(head, backend="mtp", mode=mode)
        report = compile_passes.explain(ours, *arguments)
        assert report.fusions == BOTH
        assert ("turned off" in str(report)) == mode.endswith("no-cudagraphs")


@pytest.mark.parametrize("fusions", [[], ["eh_proj"], ["lm_head_argmax"]])
def test_choosing_fusions(fusions):
    assert check(Head(), *inputs(3), fusions=fusions).fusions == dict.fromkeys(fusions, 1)


def test_gradients_are_eagers(device):
    head, (ids, hidden) = Head().to(device), inputs(3, device=device)

    def model(ids, hidden):
        values, tokens = head.logits(head.stem(ids, hidden)).max(-1)
        return values.sum(), tokens

    warned = pytest.warns(RuntimeWarning, match="needs gradients")
    with warned, torch.enable_grad(), compile_passes.record() as report:
        ours, eager = (
            torch.autograd.grad(function(ids, hidden)[0], list(head.parameters()))
            for function in (compiled(model), model)
        )
    torch.testing.assert_close(ours, eager)
    assert report.fusions == {}
    assert "needs gradients" in report.misses[0]


def test_frozen_weights_need_no_no_grad(device):
    with torch.enable_grad():
        head = Head().to(device).requires_grad_(False)
        assert check(head, *inputs(3, device=device)).fusions == BOTH


@pytest.mark.compat
def test_a_users_pass_still_runs_and_other_compiles_are_untouched():
    graphs = []

    def users_pass(graph):
        graphs.append(str(graph))

    with inductor_config.patch(post_grad_custom_pre_pass=users_pass):
        settings = inductor_config.get_config_copy(), torch._dynamo.config.get_config_copy()
        assert check(Head(), *inputs(3), dynamic=True, epilogue_fusion=False).fusions == BOTH
        assert len(graphs) == 1
        assert settings == (
            inductor_config.get_config_copy(),
            torch._dynamo.config.get_config_copy(),
        )
    torch.compile(Head(), options={"post_grad_custom_post_pass": users_pass})(*inputs(3))
    assert "aten.argmax" in graphs[1]
    assert "mtp" not in graphs[1]


def test_explain_covers_graph_breaks_and_never_runs_out():
    head = Head()

    def model(ids, *, hidden):
        state = head.stem(ids, hidden)
        torch._dynamo.graph_break()
        return (head.logits(state) / 2).argmax(-1)

    ids, hidden = inputs(3)
    for _ in range(torch._dynamo.config.recompile_limit + 2):
        report = compile_passes.explain(model, ids, hidden=hidden)
        assert (report.fusions, report.pieces, len(report.misses)) == ({"eh_proj": 1}, 2, 1)
    assert "eh_proj x1" in str(report)
    assert report.misses[0] in str(report)


def test_explain_leaves_the_models_own_compilation_alone():
    head = Head()
    for count in (2, 3):
        assert compile_passes.explain(head, *inputs(count)).fusions == BOTH
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Head.forward.__code__)


def test_explain_refuses_options_for_a_compiled_model():
    with pytest.raises(ValueError, match="already compiled"):
        compile_passes.explain(compiled(Head()), *inputs(3), options={"fusions": []})


@pytest.mark.cuda
def test_without_the_kernels_a_gpu_gets_one_warning(monkeypatch):
    monkeypatch.setattr(availability, "extension", None)
    monkeypatch.setattr(availability, "_IMPORT_FAILURE", "no such module", raising=False)
    bindings.why_unusable.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="no such module.*nvcc") as warned:
            report = check(Head().cuda(), *inputs(3, device="cuda"))
            assert torch.ops.mtp.argmax(torch.eye(2, device="cuda")).tolist() == [0, 1]
    finally:
        bindings.why_unusable.cache_clear()
    assert sum("nvcc" in str(warning.message) for warning in warned) == 1
    assert report.fusions == {}


FRESH_PROCESS = """
import json, sys, torch
from torch._dynamo.utils import counters

def model(x, w):
    logits = torch.mm(x, w) @ w
    return (x @ w).argmax(-1), logits.T.argmax(-1)

# With an empty cache, these two steps would take minutes.
import torch._inductor.config as config
config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = True, False

assert "compile_passes" not in sys.modules and "mtp_ops" not in sys.modules
runs = []
for options in json.loads(sys.argv[1]):
    counters.clear()
    ours, arguments = torch.compile(model, backend="mtp", options=options), [torch.eye(8)] * 2
    torch.testing.assert_close(ours(*arguments), model(*arguments))
    report = sys.modules["compile_passes"].explain(ours, *arguments)
    missed = counters["inductor"]["fxgraph_cache_miss"]
    runs.append([missed, report.fusions, report.misses, report.pieces])
assert not torch.cuda.is_initialized()
print(json.dumps(runs))
"""


@pytest.mark.slow
def test_caches_across_processes(tmp_path):
    def run(all_options, script=FRESH_PROCESS):
        (tmp_path / "user.py").write_text(script)
        process = subprocess.run(
            [sys.executable, "user.py", json.dumps(all_options)],
            cwd=tmp_path,
            env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout.splitlines()[-1])

    def miss(line):
        return (
            f"lm_head_argmax at user.py:{line}: `permute` comes between the LM head and the argmax."
        )

    head = {"lm_head_argmax": 1}
    assert run([{}]) == [[1, head, [miss(7)], 1]]
    # A hit, with the line that the call is on now; then other options.
    assert run([{}, {"fusions": []}], "\n" + FRESH_PROCESS) == [
        [0, head, [miss(8)], 1],
        [1, {}, [], 1],
    ]

    edited = shutil.copytree(Path(compile_passes.__file__).parent, tmp_path / "compile_passes")
    with (edited / "passes" / "argmax.py").open("a") as source:
        source.write("# edited\n")
    # An editable install would find the checkout before the copy.
    prefer_copy = "import sys; sys.meta_path.sort(key=lambda f: 'ScikitBuild' in repr(f))"
    assert run([{}], prefer_copy + FRESH_PROCESS) == [[1, head, [miss(7)], 1]]


def _draft(head, depth, ids, hidden):
    drafts = []
    for _ in range(depth):
        hidden = head.stem(ids, hidden)
        drafts.append(ids := head.logits(hidden).argmax(-1))
    return drafts


def _compile_draft_loops(mesh, cache, cases):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    counters = torch._dynamo.utils.counters
    for depth, misses in cases:
        counters.clear()
        report = check(_draft, Head(), depth, *inputs(4), dynamic=False)
        assert report.fusions == {"eh_proj": depth, "lm_head_argmax": depth}
        assert counters["inductor"]["fxgraph_cache_miss"] == misses


@pytest.mark.codegen
@pytest.mark.slow
def test_draft_lengths_share_a_cache_directory(tmp_path):
    """Each run is a new process. The second must compile three drafts, and load two."""
    ranks.run(1, _compile_draft_loops, tmp_path, [(2, 1)])
    ranks.run(1, _compile_draft_loops, tmp_path, [(3, 1), (2, 0)])
