"""The GPU prefill of a Gated DeltaNet layer, against the one in PyTorch.

fla tunes its kernels for each dtype and count of heads, so whatever reaches it has the 9B's.
"""

import itertools
import sys
import types
import warnings
from typing import NamedTuple

import checkpoints
import engines
import pytest
import releases
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from mtp_ops.cache.recurrent import RecurrentCache
from mtp_ops.layers import gated_delta
from mtp_ops.layers.packed_prompts import PackedPrompts
from mtp_ops.ops.recurrent import gated_delta_prefill
from mtp_ops.runtime import bindings, cuda_graphs

pytestmark = pytest.mark.filterwarnings("error:Recurrent layers prefill in slower")

KEY_HEADS, HEADS, SIZE, TAPS, SLOTS = 16, 32, 128, 4, 9
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE
GPU = "cuda"
RELEASED_HEADS = {
    "linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": HEADS,
    "linear_key_head_dim": SIZE, "linear_value_head_dim": SIZE,
}  # fmt: skip


class Layer(NamedTuple):
    qkv: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    state: Tensor
    conv_state: Tensor

    def forked(self):
        return self._replace(state=self.state.clone(), conv_state=self.conv_state.clone())

    def rows(self, begin, end):
        return Layer(*(each[:, begin:end] for each in self[:3]), *self[3:])

    def prefill(self):
        in_prefill = types.SimpleNamespace(slots=None, parents=None)
        return gated_delta.RecurrentState(*self[6:], None, None, in_prefill).mix(*self[:6])


def make_layer(tokens, key_heads=KEY_HEADS, heads=HEADS, dtype=torch.bfloat16):
    """Its heads range from one that keeps its state for hundreds of tokens to one that forgets."""

    def normal(*shape):
        return torch.randn(shape, device=GPU, dtype=dtype)

    channels = (2 * key_heads + heads) * SIZE
    return Layer(
        normal(1, tokens, channels),
        normal(1, tokens, heads),
        normal(1, tokens, heads),
        normal(channels, TAPS) / 2,
        torch.linspace(-7, 1, heads, device=GPU).to(dtype),
        normal(heads),
        normal(SLOTS, heads, SIZE, SIZE).float() / 8,
        normal(SLOTS, TAPS - 1, channels),
    )


def packed(lengths, slots, rows=None):
    bounds, unused = [0, *itertools.accumulate(lengths)], torch.empty(0, device=GPU)
    tables = gated_delta_prefill.PromptTables.of(
        bounds, list(slots), rows or len(slots), lambda _, table: torch.tensor(table, device=GPU)
    )
    return PackedPrompts(bounds, bounds, unused, unused, list(slots), tables)


def run(layer, prompts):
    assert gated_delta_prefill.can_run(layer.qkv, layer.state, layer.conv_state)
    with prompts.as_current():
        return layer.prefill()


def assert_near(actual, expected, tolerance):
    """Judges each token or slot apart, so that a fault in one is not lost among the others."""
    errors, sizes = (x.float().flatten(1).norm(dim=1) for x in (actual - expected, expected))
    assert (errors <= tolerance * sizes).all(), (errors / sizes).nan_to_num(0).max()


def assert_as_in_torch(result, layer, before, prompts, tolerance=0.02):
    """`before` has the states that `layer` started from, and is moved on too."""
    with prompts.as_current():
        expected = gated_delta.prefill_in_torch(*before)
    assert result.is_contiguous()
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    real = slice(prompts.query_bounds[-1])
    assert_near(result[0, real], expected[0, real], tolerance)
    assert_near(layer.state, before.state, tolerance)
    assert torch.equal(layer.conv_state, before.conv_state)


def check(layer, prompts):
    before = layer.forked()
    assert_as_in_torch(run(layer, prompts), layer, before, prompts)


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [None, 16])
@pytest.mark.parametrize("lengths", [[1], [64], [1, 2, 3, 63, 64, 65, 333], [700, 31, 33]], ids=str)
def test_unequal_prompts_go_on_from_their_own_slots(lengths, rows):
    layer, slots = make_layer(sum(lengths)), [5, 0, 8, 2, 7, 1, 3][: len(lengths)]
    others = [slot for slot in range(SLOTS) if slot not in slots]
    kept = layer.state[others]
    check(layer, packed(lengths, slots, rows))
    assert torch.equal(layer.state[others], kept)


@pytest.mark.cuda
def test_a_prompt_in_chunks_is_the_whole_prompt():
    layer, bounds = make_layer(300), [0, 1, 3, 4, 70, 72, 200, 300]
    before = layer.forked()
    results = [
        run(layer.rows(begin, end), packed([end - begin], [4]))
        for begin, end in itertools.pairwise(bounds)
    ]
    assert_as_in_torch(torch.cat(results, 1), layer, before, packed([300], [4]))


@pytest.mark.cuda
def test_padded_rows_reach_no_prompt_whatever_they_hold():
    layer = make_layer(128)
    for each in layer[:3]:
        each[:, 72:] = torch.nan
    check(layer, packed([70, 2], [1, 0], 4))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["qkv", "a", "b", "state", "conv_state"])
def test_a_nan_stays_in_its_prompt(name):
    clean, prompts = make_layer(80), packed([5, 70, 5], [2, 1, 0])
    spoilt = Layer(*(each.clone() for each in clean))
    getattr(spoilt, name)[1 if "state" in name else (0, slice(5, 75))] = torch.nan
    expected, result = run(clean, prompts)[0], run(spoilt, prompts)[0]
    assert result[5:75].isnan().all()
    assert torch.equal(result[:5], expected[:5]) and torch.equal(result[75:], expected[75:])
    for ours, theirs in zip(spoilt[6:], clean[6:], strict=True):
        assert torch.equal(ours[::2], theirs[::2])


@pytest.mark.cuda
@pytest.mark.parametrize("offset", [1, 4])
def test_strided_inputs_and_fp32_parameters(offset):
    """A merged projection gives such views. Those that are not aligned must be copied."""
    layer = make_layer(70)
    merged = torch.cat([layer.a[..., :offset], *layer[:3]], 2)
    _, *views = merged.split([offset, CHANNELS, HEADS, HEADS], 2)
    check(
        Layer(*views, *(each.float() for each in layer[3:6]), *layer[6:]), packed([67, 3], [3, 6])
    )


@pytest.mark.cuda
def test_one_graph_serves_other_bounds_and_slots():
    layer, captured = make_layer(192), packed([192], [0], 4)
    run(layer, captured)
    before = layer.forked()
    with captured.as_current():
        graph, result = cuda_graphs.of_current_stream(0).capture(layer.prefill, ())
    assert len(graph.pieces) == 1
    assert torch.equal(layer.state, before.state)
    for lengths, slots in (([130, 62], [0, 1]), ([2, 1, 150, 39], [1, 0, 7, 3]), ([9], [1])):
        prompts = packed(lengths, slots, 4)
        for table, values in zip(captured.tables, prompts.tables, strict=True):
            table.copy_(values)
        graph.replay()
        assert_as_in_torch(result, layer, before, prompts)


def test_a_decoders_captured_prefills_leave_the_states_of_the_torch_path(
    monkeypatch, capturing, device, tmp_path
):
    """The CPU has only the torch path, and so checks just which graphs there are."""
    sizes = RELEASED_HEADS if device == GPU else {}
    releases.write(releases.CONFIGS["qwen3_5_text"] | sizes, tmp_path)
    settings = {"dtype": "bf16", "enable_prefix_caching": False, "max_cache_tokens": 4096}
    ours = capturing(tmp_path, **settings)
    plain = checkpoints.load(tmp_path, device, chunk=2048, **settings)
    # The first has the most prompts, since more slots would end the graphs.
    for lengths in ([9] * 5, [60], [3, 40], [7] * 8, [20, 1, 2, 30], [33], [5, 5, 50]):
        prompts = [torch.randint(1, 90, (length,)).tolist() for length in lengths]
        ours.generate(prompts, 1)
        with monkeypatch.context() as patches:
            patches.setattr(gated_delta_prefill, "can_run", lambda *_: False)
            plain.generate(prompts, 1)
        states = [
            engines.runner_of(each).model.cache._caches[RecurrentCache]._tensors[0][0]
            for each in (ours, plain)
        ]
        used = engines.scheduler_of(plain)._free_slots[-len(lengths) :]
        assert_near(states[0][used], states[1][used], 0.02)
    graphs = {key: graph for key, graph in engines.graphs_of(ours).items() if key[0] == "prefill"}
    assert {key[2] for key in graphs} == {1, 4, 16}
    if device == GPU:
        splits = ours.model.config.layer_types.count("full_attention")
        assert {len(graph.pieces) for graph in graphs.values()} == {2 * splits + 1}


@pytest.mark.cuda
def test_a_compiled_chat_keeps_to_transformers(tmp_path):
    """A near tie may fall either way in bf16, so fp32 logits after the same text judge a token."""
    releases.write(releases.CONFIGS["qwen3_5_text"] | RELEASED_HEADS, tmp_path)
    decoder = checkpoints.load(tmp_path, GPU, compile=True, dtype="bf16", chunk=None)
    exact = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).float().to(GPU)
    chats = [torch.randint(1, 90, (length,)).tolist() for length in (150, 40, 3)]
    for turn in range(3):
        result = decoder.generate(chats, 12)
        assert (result.stats.cached_prompt_tokens > 100) == (turn > 0)
        for chat, reply in zip(chats, result.tokens, strict=True):
            chat += reply
            logits = exact(torch.tensor([chat[:-1]], device=GPU)).logits[0, -len(reply) :]
            shortfalls = logits.amax(1) - logits[range(len(reply)), reply]
            assert shortfalls.max() < 0.25 * logits.std()
            chat += [7, 8, 9]


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("key_heads", "heads"), [(16, 16), (16, 48), (1, 3)])
def test_the_mixing_kernel_at_other_counts_of_heads(monkeypatch, dtype, key_heads, heads):
    """fla is left out, since it would tune itself for each of these."""
    layer, mixed = make_layer(192, key_heads, heads, dtype), []
    before, prompts = layer.forked(), packed([33, 1, 2, 97, 32], [3, 0, 8, 1, 5], 16)
    monkeypatch.setattr(gated_delta_prefill, "_tune", lambda *_: None)
    monkeypatch.setattr(
        gated_delta_prefill, "_recur", lambda ours, states, _: (mixed.extend(ours), states)
    )
    gated_delta_prefill.prefill(prompts.tables, *layer)

    expected = []

    def note(queries, *rest):
        expected.append((queries * SIZE**0.5, *rest[:4]))
        return rest[1]

    monkeypatch.setattr(gated_delta, "_delta_rule", note)
    with prompts.as_current():
        gated_delta.prefill_in_torch(*before)
    for ours, parts in zip(mixed, zip(*expected, strict=True), strict=True):
        ours = ours[0, :165].repeat_interleave(heads // ours.shape[2], 1)
        assert_near(ours, torch.cat(parts), 0.01)
    assert torch.equal(layer.conv_state, before.conv_state)


@pytest.mark.cuda
def test_other_lengths_and_counts_compile_nothing(monkeypatch):
    import triton

    layer, compiled = make_layer(600), []
    run(layer, packed([100], [0]))
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for lengths in ([1], [16], [17, 5], [3] * 8, [599, 1]):
        run(layer, packed(lengths, range(len(lengths))))
    assert not compiled


def test_padding_rows_are_empty_and_repeat_the_last_prompts_write():
    tables = gated_delta_prefill.PromptTables.of([0, 1, 65], [4, 2], 4, lambda _, table: table)
    assert tables == ([0, 1, 65, 65, 65], [4, 2, 2, 2], [0, 1, 1, 1])


class OnGpu(Tensor):
    is_cuda = True


@pytest.fixture
def install_fla(monkeypatch):
    """Makes an imitation of this version importable, or none."""

    def install(version):
        module = version and types.SimpleNamespace(__version__=version, chunk_gated_delta_rule=id)
        for name in ("fla", "fla.ops.gated_delta_rule"):
            monkeypatch.setitem(sys.modules, name, module)

    monkeypatch.setattr(bindings, "why_unusable", lambda ordinal: None)
    gated_delta_prefill._chunked_rule.cache_clear()
    yield install
    gated_delta_prefill._chunked_rule.cache_clear()


def can_run(kind=OnGpu, dtype=torch.bfloat16, size=SIZE, taps=TAPS):
    qkv, conv_state = (torch.zeros(1, rows, 3 * SIZE, dtype=dtype) for rows in (5, taps - 1))
    state = torch.zeros(1, 1, size, size)
    return gated_delta_prefill.can_run(qkv.as_subclass(kind), state, conv_state)


@pytest.mark.parametrize("version", ["0.6.2", "0.10.0", None])
def test_only_16_bit_heads_of_the_released_size_on_a_gpu_look_for_fla(install_fla, version):
    install_fla(version)
    for other in ({"kind": Tensor}, {"dtype": torch.float32}, {"size": 64}, {"taps": 3}):
        assert not can_run(**other)
    if version:
        assert can_run() and can_run(dtype=torch.float16)


def test_fla_is_no_use_without_our_kernels(install_fla, monkeypatch):
    install_fla("0.6.2")
    monkeypatch.setattr(bindings, "why_unusable", lambda ordinal: "they are not built")
    assert not can_run()


@pytest.mark.parametrize(("version", "cause"), [(None, "import of fla"), ("0.4.1", "is 0.4.1")])
def test_a_missing_or_old_fla_gets_one_warning(install_fla, version, cause):
    install_fla(version)
    with pytest.warns(RuntimeWarning, match=rf"{cause}.*pip install '\.\[fla\]'"):
        assert not can_run()
    with warnings.catch_warnings(action="error"):
        assert not can_run()
