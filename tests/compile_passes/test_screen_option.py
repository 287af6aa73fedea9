"""The backend's ``screen`` option, and the decoder's keys."""

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, load
from heads import Head, check, compiled, inputs

import compile_passes
import mtp_ops
from mtp_ops.ops.screening import screened_argmax

pytestmark = pytest.mark.codegen_optional


@pytest.fixture
def screened_bits(monkeypatch):
    """Of each call that has got as far as a copy."""
    calls, copy_for = [], screened_argmax.copy_for
    monkeypatch.setattr(
        screened_argmax, "copy_for", lambda *args: calls.append(args[1]) or copy_for(*args)
    )
    return calls


def head_and_hidden(device, *leading, **settings):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return Head(**settings).to(device, dtype), inputs(*leading, dtype=dtype, device=device)[1]


@pytest.mark.codegen
@pytest.mark.parametrize("screen", ["int8", "int4"])
def test_a_head_is_screened_with_its_value_and_normed_state(device, screened_bits, screen):
    head, hidden = head_and_hidden(device, 2, 3, bias=True)

    def pick(hidden):
        state = head.norm(hidden)
        return state, *head.lm_head(state)[..., :100].max(-1)

    report = check(pick, hidden, screen=screen)
    assert (report.fusions, report.screens) == ({"lm_head_argmax": 1}, {screen: 1})
    assert not report.misses
    assert f"{screen} screen x1" in str(report)
    assert set(screened_bits) == {screened_argmax.BITS[screen]}
    assert (report.captures > 0) == (device == "cuda")


def test_it_is_off_by_default(screened_bits):
    head, hidden = head_and_hidden("cpu", 3)
    report = check(lambda hidden: head.logits(hidden).argmax(-1), hidden)
    assert (report.screens, report.misses, screened_bits) == ({}, [], [])


@pytest.mark.compat
def test_a_head_after_a_split_and_one_called_as_an_op_are_screened(device):
    head, hidden = head_and_hidden(device, 3)

    def pick(hidden):
        first = mtp_ops.lm_head_argmax(hidden, head.lm_head.weight)
        return first, head.logits(hidden.flip(0)).argmax(-1)

    report = check(pick, hidden, screen="int8", split_ops=["aten::flip"])
    assert (report.screens, report.pieces) == ({"int8": 2}, 2)


def _with_logits(head, hidden):
    logits = head.logits(hidden)
    return logits, logits.argmax(-1)


def _then_written(head, hidden):
    tokens = head.logits(hidden).argmax(-1)
    head.lm_head.weight.mul_(2).div_(2)
    return tokens


def _in_a_branch(head, hidden):
    def pick(hidden):
        return head.logits(hidden).argmax(-1)

    return torch.cond(hidden.sum() > 0, pick, lambda hidden: pick(-hidden), (hidden,))


@pytest.mark.parametrize(
    ("function", "tokens", "reason"),
    [
        (_with_logits, 3, "its logits are needed"),
        (Head.logits, 3, "no LM head was fused with an argmax"),
        (lambda head, x: head.logits(x).argmax(-1), 65, "65 tokens, and int8 pays up to 64"),
        (lambda head, x: (x @ (2 * head.lm_head.weight).T).argmax(-1), 3, "not an input"),
        (_in_a_branch, 3, "not an input"),
        (_then_written, 3, "the graph writes its weight"),
    ],
)
def test_the_report_says_why_a_head_is_not_screened(screened_bits, function, tokens, reason):
    report = check(function, *head_and_hidden("cpu", tokens), screen="int8")
    assert report.misses
    assert all(reason in miss for miss in report.misses), report
    assert (report.screens, screened_bits) == ({}, [])


@pytest.mark.cuda
def test_fp32_on_a_gpu_is_reported():
    report = check(Head().cuda(), *inputs(3, device="cuda"), screen="int8")
    assert "not torch.float32" in report.misses[0]


def test_a_dynamic_batch_is_screened_when_it_is_small(screened_bits):
    head, hidden = head_and_hidden("cpu", 40)
    run = compiled(lambda hidden: head.logits(hidden).argmax(-1), dynamic=True, screen="int4")
    assert "only in smaller calls" in compile_passes.explain(run, hidden).misses[0]
    assert screened_bits == []
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(run(hidden[:5].clone()), head.logits(hidden[:5]).argmax(-1))
    assert screened_bits == [4]


def test_the_class_compiles_with_dynamic_shapes():
    head, hidden = head_and_hidden("cpu", 2, 3)
    screened = mtp_ops.ScreenedHead(head.lm_head.weight, norm_weight=head.norm.weight)
    check(lambda x: (screened.argmax(x), *screened.survivors(x)), hidden, dynamic=True)


@pytest.mark.parametrize("screen", ["int2", 8, True, ["int8"]])
def test_a_bad_option_is_named(screen):
    with pytest.raises(ValueError, match="option screen must be None, 'int8' or 'int4', got"):
        compile_passes.explain(torch.sin, torch.ones(1), options={"screen": screen})


@pytest.mark.parametrize(
    ("device", "modules"),
    [("cpu", 1), *(pytest.param("cuda", count, marks=pytest.mark.cuda) for count in (1, 2))],
)
@pytest.mark.slow
def test_the_decoders_text_is_unchanged_also_after_a_write(screened_bits, device, modules):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    settings = {"device": device, "compile": True, "dtype": dtype}
    folder = checkpoint("llama", modules)
    ours = load(folder, **settings, draft_screen="int4", verify_screen="int8")
    plain = load(folder, **settings)
    with compile_passes.record() as report:
        tokens = ours.generate(PROMPTS, 9).tokens
    assert report.screens["int8"] == 1
    assert report.screens["int4"] == report.fusions["lm_head_argmax"] - 1
    assert screened_bits[:4] == [8, 4, 4, 4]
    assert tokens == plain.generate(PROMPTS, 9).tokens

    for decoder in (ours, plain):
        decoder.model.lm_head.weight.neg_()
    assert tokens != ours.generate(PROMPTS, 9).tokens == plain.generate(PROMPTS, 9).tokens


def test_the_decoder_never_verifies_with_a_guess():
    with pytest.raises(ValueError, match="verify_screen must be 'int8', or left out, got 'int4'"):
        mtp_ops.SpeculativeConfig(verify_screen="int4")
    with pytest.raises(ValueError, match="compile_options cannot set screen"):
        mtp_ops.SpeculativeDecoder.from_pretrained(
            checkpoint("llama"), compile_options={"screen": "int4"}
        )


def test_the_keys_round_trip_in_any_letter_case(tmp_path):
    config = mtp_ops.SpeculativeConfig.from_dict({"draft_screen": "INT4", "verify_screen": "Int8"})
    assert (config.draft_screen, config.verify_screen) == ("int4", "int8")
    (tmp_path / "options.yml").write_text(config.to_yaml())
    assert mtp_ops.SpeculativeConfig.from_yaml(tmp_path / "options.yml") == config
    with pytest.raises(ValueError, match="draft_screen must be 'int8' or 'int4'"):
        mtp_ops.SpeculativeConfig.from_dict({"draft_screen": 4})
