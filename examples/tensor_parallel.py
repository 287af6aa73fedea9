"""Generates on several ranks, and compares the text with that of transformers on one device.

torchrun --nproc-per-node 2 examples/tensor_parallel.py [checkpoint] [--data-parallel]
"""

import argparse
import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.checkpoints.loading import load_model
from mtp_ops.hf.checkpoints.saving import save_checkpoint
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.requests.prompt_files import encode

QUESTIONS = ["What makes volcanoes interesting?", "Why is the sea salty?", "How is bread baked?"]
RANDOM_LLAMA = {
    "vocab_size": 1001, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2,
    "num_attention_heads": 8, "eos_token_id": None,
}  # fmt: skip


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkpoint", nargs="?", help="with MTP weights; default: a small random Llama"
    )
    parser.add_argument(
        "--data-parallel", action="store_true", help="deal the prompts out; share only the LM head"
    )
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU"
    )
    arguments = parser.parse_args()
    if arguments.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be positive, got {arguments.max_new_tokens}")
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"start this with `torchrun --nproc-per-node 2 examples/{parser.prog}`")
    return arguments


def connect(device: str) -> DeviceMesh:
    backend = "gloo"
    if device == "cuda":
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus:  # NCCL refuses ranks that share a GPU
            backend = "nccl"
    dist.init_process_group(backend)
    world: Any = dist.group.WORLD
    return DeviceMesh.from_group(world, device)


def save_random_llama(folder: str) -> str:
    torch.manual_seed(0)  # so that every rank makes the same one
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**RANDOM_LLAMA))
    save_checkpoint(model, [MtpModule(model)], folder)
    return folder


def plain_tokens(model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    sequences = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
    )
    return sequences[0, len(prompt) :].tolist()


def run(arguments: argparse.Namespace, checkpoint: str, mesh: DeviceMesh) -> list[str]:
    """This rank's lines of the report."""
    on_cpu, rank, shared = arguments.device == "cpu", mesh.get_local_rank(), arguments.data_parallel
    decoder = SpeculativeDecoder.from_pretrained(
        checkpoint,
        SpeculativeConfig(enable_attention_dp=shared, enable_lm_head_tp_in_adp=shared),
        dtype=torch.float32 if on_cpu else None,
        compile=not on_cpu if arguments.compile is None else arguments.compile,
        device_mesh=mesh,
    )
    prompts, show = [list(question.encode()) for question in QUESTIONS], str
    if arguments.checkpoint:
        tokenizer = decoder.tokenizer
        prompts, show = [encode(tokenizer, q) for q in QUESTIONS], tokenizer.decode
    if shared:
        prompts = prompts[rank :: mesh.size()]
    result = decoder.generate(prompts, arguments.max_new_tokens)
    decoder.close()  # NCCL does not shut down while the decoder's CUDA graphs exist

    whole = load_model(checkpoint, decoder.model.dtype, decoder.model.device)
    share = len(decoder.model.lm_head.weight), len(whole.lm_head.weight)
    lines = [f"Rank {rank} holds {share[0]} of the LM head's {share[1]} rows."]
    for prompt, tokens in zip(prompts, result.tokens, strict=True):
        same = tokens == plain_tokens(whole, prompt, arguments.max_new_tokens)
        verdict = "as on one device" if same else "differs; in 16 bits a near tie can flip"
        lines.append(f"  {show(tokens)!r} ({verdict})")
    return lines


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        # Before connecting, after which transformers saves on rank 0 alone.
        checkpoint = arguments.checkpoint or save_random_llama(scratch)
        mesh = connect(arguments.device)
        try:
            lines = run(arguments, checkpoint, mesh)
        except (OSError, ValueError) as error:
            raise SystemExit(f"Cannot run {checkpoint}: {error}") from None
    reports: list[Any] = [None] * mesh.size()
    dist.all_gather_object(reports, "\n".join(lines))
    if mesh.get_local_rank() == 0:
        print(f"{mesh.size()} ranks on {arguments.device}, over {dist.get_backend()}")
        print(*reports, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
