"""Compile transformers' MtpModel, unedited, with backend="mtp", and compare it with eager.

python examples/compile_mtp_head.py                       # SmolLM2-135M-Instruct, real text
python examples/compile_mtp_head.py --preset deepseek-v3  # real widths, random weights, no download
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config
from transformers.modeling_layers import MtpModel

import compile_passes  # only for the report: the backend is found by its name

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A language model writes one token at a time, and for each token it has to read all of its "
    "weights from memory. Speculative decoding lets a small head guess the next few tokens, and "
    "then checks the guesses in a single pass of the large model. The text comes out the same, "
    "because a wrong guess is thrown away, but every right guess saves a whole trip through memory."
)
WINDOW = 4  # tokens in a call, as after a step that accepted three drafts
DEEPSEEK_EXPERTS = 16


class Subject(NamedTuple):
    head: torch.nn.Module
    ids: Tensor  # [1, length]
    hidden: Tensor  # [1, length, width], the target model's final states
    description: str


def smollm2(device: str, dtype: torch.dtype) -> Subject:
    try:
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).to(device)
        ids = AutoTokenizer.from_pretrained(SMOLLM2)(TEXT, return_tensors="pt").input_ids.to(device)
    except OSError as error:
        raise SystemExit(
            f"Could not load {SMOLLM2}: {error}\nWithout a network, use --preset deepseek-v3."
        ) from None
    return Subject(
        new_mtp_head(model),
        ids,
        model.model(ids).last_hidden_state,
        f"{SMOLLM2}: pretrained embedding and LM head, hidden states from real text.\n"
        "The added MTP layer is untrained, so its drafts test agreement and speed, not quality.",
    )


def deepseek_v3(device: str, dtype: torch.dtype) -> Subject:
    config = DeepseekV3Config(
        num_hidden_layers=1,
        first_k_dense_replace=0,
        n_routed_experts=DEEPSEEK_EXPERTS,
        n_group=1,
        topk_group=1,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        ids = torch.randint(config.vocab_size, (1, 64))
        hidden = torch.randn(1, 64, config.hidden_size, dtype=dtype)
    return Subject(
        new_mtp_head(model),
        ids,
        hidden,
        f"DeepSeek-V3's widths, with {DEEPSEEK_EXPERTS} of its 256 experts. "
        "Weights and hidden states are random.",
    )


def new_mtp_head(model: Any) -> torch.nn.Module:
    model.config.num_mtp_layers = 1
    with torch.device(model.device):
        head = MtpModel(model, num_mtp_layers=1)
    for weight in head.layers.parameters():
        if weight.dim() > 1:  # MtpModel leaves the experts uninitialised
            weight.normal_(std=model.config.initializer_range)
    head.layers.to(model.dtype)
    return head.eval()


def windows(subject: Subject) -> list[tuple[Any, ...]]:
    """MtpModel's arguments: each state goes with the token that follows it. No cache is kept."""
    length = subject.ids.shape[1]
    positions = torch.arange(length, device=subject.ids.device)[None]
    return [
        (
            subject.ids[:, start + 1 : start + 1 + WINDOW].clone(),
            subject.hidden[:, start : start + WINDOW].clone(),
            torch.ones_like(positions[:, :WINDOW]),
            positions[:, start + 1 : start + 1 + WINDOW].clone(),
            None,
        )
        for start in range(length - WINDOW)
    ]


def milliseconds(function: Callable[..., Any], calls: list[tuple[Any, ...]], device: str) -> float:
    """Wall-clock time per call, host included: the median of three passes after a warm-up."""
    passes = []
    for _ in range(4):
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        if device == "cuda":
            torch.cuda.synchronize()
        passes.append((time.perf_counter() - start) * 1000 / len(calls))
    return statistics.median(passes[1:])


def our_kernels(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function(*arguments)
        torch.cuda.synchronize()
    names = [event.name.replace("(anonymous namespace)::", "") for event in profile.events()]
    return [name.partition("(")[0] for name in names if name.startswith("void mtp::")]


def compare(
    title: str, function: Callable[..., Any], subject: Subject, count: int | None, device: str
) -> None:
    print(f"\n== {title}")
    calls = windows(subject)[:count]
    ours = torch.compile(function, backend="mtp")
    differing, largest_gap = 0, 0.0
    with compile_passes.record() as report:
        for arguments in calls:
            token = ours(*arguments)[0].item()
            expected, logits, _ = subject.head(*arguments)
            differing += token != expected.item()
            largest_gap = max(largest_gap, (logits.max() - logits[0, 0, token]).item())
    print(report)
    print(f"\n{len(calls) - differing} of {len(calls)} tokens equal eager's.")
    if differing:
        print(f"In the others, eager scores our token at most {largest_gap:.3g} below its own.")
    if device == "cuda":
        print("Our kernels in the profiler's trace:", *our_kernels(ours, calls[0]), sep="\n  ")

    contenders = {"eager": function, "inductor": torch.compile(function)}
    if device == "cuda":
        contenders["reduce-overhead"] = torch.compile(function, mode="reduce-overhead")
    for name, contender in {**contenders, "mtp": ours}.items():
        print(f"{name:>16}: {milliseconds(contender, calls, device):8.3f} ms a call")


@torch.no_grad()
def main() -> None:
    presets = {"smollm2": smollm2, "deepseek-v3": deepseek_v3}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--preset", choices=presets, default="smollm2")
    parser.add_argument("--calls", type=int, help="use only the first CALLS windows of the text")
    arguments = parser.parse_args()
    if arguments.calls is not None and arguments.calls < 1:
        parser.error(f"--calls must be at least 1, got {arguments.calls}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    small_and_on_cpu = device == "cpu" and arguments.preset == "smollm2"
    dtype = torch.float32 if small_and_on_cpu else torch.bfloat16
    torch.manual_seed(0)
    subject = presets[arguments.preset](device, dtype)
    print(subject.description)
    if device == "cuda":
        print(f"Running in {dtype} on {torch.cuda.get_device_name()}.")
    else:
        print(f"Running in {dtype} on the CPU, where our ops are references: expect no speed-up.")

    def tokens_only(*inputs: Any) -> tuple[Tensor]:
        return subject.head(*inputs)[:1]

    compare("MtpModel, which returns its logits", subject.head, subject, arguments.calls, device)
    compare("A wrapper that keeps only the tokens", tokens_only, subject, arguments.calls, device)


if __name__ == "__main__":
    main()
