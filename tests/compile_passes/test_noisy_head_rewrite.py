"""An LM head, Gumbel noise and an argmax become one op."""

import pytest
import torch
from heads import Head, check, inputs

pytestmark = pytest.mark.codegen_optional
add_noise = torch.ops.mtp.add_gumbel_noise


def head_and_arguments(device, *leading):
    counters = torch.randint(2**40, leading, device=device)
    temperatures = torch.full(leading, 3.0, device=device)
    return Head(bias=True).to(device), inputs(*leading, device=device)[1], counters, temperatures


@pytest.mark.parametrize("keeps_state", [False, True])
def test_the_noise_goes_into_the_head_whatever_the_shape_of_its_rows(device, keeps_state):
    head, *arguments = head_and_arguments(device, 6)

    def pick(hidden, counters, temperatures):
        state = head.norm(hidden.view(2, 3, -1))
        logits = head.lm_head(state).flatten(0, 1)
        return add_noise(logits, counters, temperatures).argmax(-1), state if keeps_state else None

    report = check(pick, *arguments)
    assert (report.fusions, report.misses) == ({"lm_head_argmax": 1}, [])


@pytest.mark.parametrize("also", ["logits", "scores", "value"])
def test_a_head_is_left_alone_if_more_than_its_token_is_read(also):
    head, *arguments = head_and_arguments("cpu", 4)

    def pick(hidden, counters, temperatures):
        scores = add_noise(logits := head.logits(hidden), counters, temperatures)
        value, tokens = scores.max(-1)
        return tokens, {"logits": logits, "scores": scores, "value": value}[also]

    assert "lm_head_argmax" not in check(pick, *arguments).fusions


def test_an_int8_screen_is_left_out():
    head, *arguments = head_and_arguments("cpu", 4)

    def pick(hidden, counters, temperatures):
        return add_noise(head.logits(hidden), counters, temperatures).argmax(-1)

    report = check(pick, *arguments, screen="int8")
    assert (report.fusions, report.screens) == ({"lm_head_argmax": 1}, {})
    assert "does not cover the noise" in report.misses[0]
