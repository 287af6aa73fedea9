"""Trains an MTP layer for a frozen Llama-style model, on the model's own replies.

Most of the time budget goes to writing replies, since the layer soon learns a few by heart. The
result is a checkpoint that ``SpeculativeDecoder.from_pretrained`` loads.
"""

import argparse
import itertools
import math
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import chat_prompts
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoTokenizer, DynamicCache

from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.folder import Folder
from mtp_ops.hf.loading import load_model
from mtp_ops.hf.saving import save_checkpoint
from mtp_ops.hf.target import family_in

WRITING_SHARE = 0.75
REPLY_TOKENS = 128
REPLIES_AT_ONCE = 48
REPLY_TEMPERATURE = 0.6  # greedy replies repeat themselves, and so teach less
REPLIES_PER_UPDATE = 3
LEARNING_RATE = 2e-3
WARM_UP_SHARE = 0.05
WEIGHT_DECAY = 0.1
# Scoring the whole vocabulary would cost five times as much as the layer that is trained.
SCORED_TOKENS = 3072
TEACHER_TEMPERATURE = 0.7  # only the likeliest token counts when drafts are verified
STATE_LOSS_WEIGHT = 2.0
SECOND_DRAFT_WEIGHT = 0.5


class Reply(NamedTuple):
    """From the last prompt token on."""

    ids: Tensor  # [T]
    hidden: Tensor  # [T, H]: the model's final state at each of them


def timed(seconds: float, label: str) -> Iterator[tuple[float, tqdm]]:
    """The share of the time that has passed, until it is up, with a progress bar."""
    start = time.monotonic()
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, desc=label, bar_format=layout, mininterval=1) as bar:
        share = 0.0
        while share < 1:
            yield share, bar
            share = min((time.monotonic() - start) / seconds, 1.0)
            bar.update(share - bar.n)


@torch.no_grad()
def continue_prompts(model: Any, prompts: list[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    """A token ``[B]`` and its final state ``[B, H]`` at a time, from the prompts' last on."""
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
    cache = DynamicCache(config=model.config)
    while True:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        hidden = model.get_decoder()(ids, mask, positions, cache).last_hidden_state[:, -1].clone()
        yield ids[:, -1], hidden
        logits, likeliest = model.lm_head(hidden).float().topk(8)
        ids = likeliest.gather(1, (logits / REPLY_TEMPERATURE).softmax(-1).multinomial(1))
        mask = F.pad(mask, (0, 1), value=1)


def write_replies(model: Any, tokenizer: Any, texts: list[str], seconds: float) -> list[Reply]:
    clock = timed(seconds, "Writing replies")
    prompts = (chat_prompts.encode(tokenizer, text) for text in itertools.cycle(texts))
    stop = model.generation_config.eos_token_id
    stop_ids = torch.tensor([] if stop is None else stop, device=model.device)
    replies: list[Reply] = []
    while True:
        steps = continue_prompts(model, list(itertools.islice(prompts, REPLIES_AT_ONCE)))
        taken = []
        for step in itertools.islice(steps, REPLY_TOKENS):
            taken.append(step)
            tick = next(clock, None)
            if tick is None and len(taken) > 3:
                break
        ids, hidden = (torch.stack(column, 1) for column in zip(*taken, strict=True))
        lengths = 1 + (torch.isin(ids[:, 1:], stop_ids).cumsum(1) == 0).sum(1)
        replies += [Reply(ids[i, :n], hidden[i, :n]) for i, n in enumerate(lengths) if n > 3]
        if tick is None:
            return replies
        tick[1].set_postfix(tokens=sum(len(reply.ids) for reply in replies))


def new_module(model: Any) -> MtpModule:
    """Starts close to a function that passes its inputs on."""
    module = MtpModule(model).to(model.device)
    with torch.no_grad():
        module.layer.self_attn.o_proj.weight.zero_()
        module.layer.mlp.down_proj.weight.zero_()
        module.norm.weight.copy_(model.get_decoder().norm.weight)
    return module


def batch_loss(
    model: Any, module: MtpModule, replies: list[Reply], common_ids: Tensor
) -> tuple[Tensor, float]:
    """The loss, and how often the first draft is the model's own choice."""
    ids = pad_sequence([reply.ids for reply in replies], batch_first=True, padding_value=-1)
    states = pad_sequence([reply.hidden for reply in replies], batch_first=True).float()
    head = model.lm_head.weight[torch.cat([common_ids, ids[ids >= 0]]).unique()].float()
    teacher = F.linear(states / TEACHER_TEMPERATURE, head).softmax(-1)
    embeds = model.get_input_embeddings()(ids.clamp(min=0)).float()
    positions = torch.arange(ids.shape[1], device=ids.device)[None]

    # The second draft starts from the module's own output, as it does when decoding.
    hidden, losses, hits = states, [], []
    for depth in (1, 2):
        rotary = model.get_decoder().rotary_emb(states, positions[:, depth:])
        hidden = module(embeds[:, depth:], hidden[:, :-1], rotary)
        real = ids[:, depth:] >= 0
        guess, truth, wanted = hidden[real], states[:, depth:][real], teacher[:, depth:][real]
        logits = F.linear(guess, head)
        state_loss = F.mse_loss(guess, truth) / truth.square().mean()
        losses.append(F.cross_entropy(logits, wanted) + STATE_LOSS_WEIGHT * state_loss)
        hits.append((logits.argmax(-1) == wanted.argmax(-1)).float().mean().item())
    return losses[0] + SECOND_DRAFT_WEIGHT * losses[1], hits[0]


def train(model: Any, replies: list[Reply], seconds: float) -> MtpModule:
    module = new_module(model)
    matrices = [weight for weight in module.parameters() if weight.dim() > 1]
    vectors = [weight for weight in module.parameters() if weight.dim() == 1]
    optimizer = torch.optim.AdamW(
        matrices, betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True
    )
    optimizer.add_param_group({"params": vectors, "weight_decay": 0.0})
    counts = torch.cat([reply.ids for reply in replies]).bincount(minlength=model.config.vocab_size)
    common_ids = counts.topk(min(SCORED_TOKENS, len(counts))).indices
    order = random.Random(0)
    stream = (reply for _ in itertools.count() for reply in order.sample(replies, len(replies)))

    average = 0.0
    for share, bar in timed(seconds, "Training"):
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(0.01 + share / WARM_UP_SHARE, 1 - share)
        batch = list(itertools.islice(stream, REPLIES_PER_UPDATE))
        loss, hit_rate = batch_loss(model, module, batch, common_ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average += 0.05 * (hit_rate - average)
        bar.set_postfix(right=f"{average:.0%}", refresh=False)
    return module


def save_head_alone(model: Any, module: MtpModule, folder: Path) -> Path:
    """In a new folder under ``folder``, or among the temporary files if that has failed."""
    state = module.stored_state(model.config)
    for parent in (folder, Path(tempfile.gettempdir())):
        try:
            parent.mkdir(parents=True, exist_ok=True)
            spare = Path(tempfile.mkdtemp(prefix="head-", dir=parent))
            save_file(state, spare / "model.safetensors")
            return spare
        except (OSError, SafetensorError) as error:
            print(f"Cannot write to {parent}: {error}", file=sys.stderr)
    raise SystemExit("There is nowhere to save the head.")


def save(model: Any, tokenizer: Any, module: MtpModule, dtype: torch.dtype, folder: Path) -> Path:
    """Returns the checkpoint's place: not ``folder``, if that would overwrite a file.

    The head is small, so it is written first and outlives any failure to write the rest.
    """
    spare = save_head_alone(model, module, folder)
    whole = spare / "checkpoint"
    try:
        save_checkpoint(model.to(dtype), [module], whole)
        tokenizer.save_pretrained(whole)
        # With config.json last, an interrupted run leaves nothing that passes for a checkpoint.
        names = sorted((file.name for file in whole.iterdir()), key="config.json".__eq__)
        if spare.parent != folder or any((folder / name).exists() for name in names):
            return whole
        for name in names:
            (whole / name).rename(folder / name)
    except BaseException:
        print(f"The head is kept in {spare}; name that in speculative_model.", file=sys.stderr)
        raise
    shutil.rmtree(spare)
    return folder


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--minutes", type=float, default=5, help="the time budget")
    parser.add_argument("--prompts", type=Path, help="a UTF-8 file with a prompt on each line")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes < math.inf:
        parser.error(f"--minutes must be positive, got {arguments.minutes}")
    arguments.texts = chat_prompts.TRAINING
    if arguments.prompts:
        try:
            lines = arguments.prompts.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            parser.error(f"cannot read {arguments.prompts}: {error}")
        arguments.texts = [line.strip() for line in lines if line.strip()]
        if not arguments.texts:
            parser.error(f"{arguments.prompts} has no prompts")
    output = arguments.output = arguments.output.resolve()
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            parser.error(f"{output} is in use; remove it or choose another --output")
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryDirectory(dir=output).cleanup()
    except OSError as error:
        parser.error(f"cannot write to --output {output}: {error}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    family = family_in(Folder(arguments.model, {}))
    if family.has_experts or family.has_recurrence:
        kind = "experts" if family.has_experts else "recurrent layers"
        raise SystemExit(f"{arguments.model} has {kind}; this example takes dense attention only.")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    model = load_model(arguments.model, device=torch.device(arguments.device))
    stored_dtype = model.dtype
    if model.device.type == "cpu":
        model.float()  # most CPUs multiply 16-bit floats several times slower
    model.requires_grad_(False)

    seconds = arguments.minutes * 60
    replies = write_replies(model, tokenizer, arguments.texts, seconds * WRITING_SHARE)
    if not replies:
        raise SystemExit("The model's replies were all too short to learn from.")
    module = train(model, replies, seconds * (1 - WRITING_SHARE))
    saved = save(model, tokenizer, module, stored_dtype, arguments.output)
    tokens = sum(len(reply.ids) for reply in replies)
    print(f"Trained on {tokens} tokens and saved to {saved}")
    if saved != arguments.output:
        raise SystemExit(f"{arguments.output} changed during training, so it was not used.")


if __name__ == "__main__":
    main()
