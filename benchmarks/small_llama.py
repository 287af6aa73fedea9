"""Tokens/s with real acceptance: a small Llama and its MTP layer, trained here on Python's standard
library, against the same decoder without drafts. Prompts come from files that are held out.
"""

import argparse
import random
import sysconfig
import time
from pathlib import Path
from typing import Any

import timing
import torch
import torch.nn.functional as F
from looping import is_looping
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.checkpoints.saving import save_checkpoint
from mtp_ops.hf.drafters.mtp_module import MtpModule

VOCABULARY, WIDTH = 4096, 512
SEQUENCES, SEQUENCE_TOKENS = 64, 512
LEARNING_RATE, WARM_UP_SHARE = 1.5e-3, 0.05
HELD_OUT_EVERY = 12
DRAFTS, PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 3, 96, 128, 128
WARM_UP_TOKENS = 20000


def read_corpus() -> tuple[Tensor, list[list[int]]]:
    """The training tokens, and the prompts."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [
        path
        for path in sorted(root.rglob("*.py"))
        if "-packages" not in str(path.relative_to(root))
    ]
    texts = [path.read_text(encoding="utf-8", errors="replace") for path in paths]
    # The codec tables are near copies of each other, so holding one out would hide nothing.
    texts = [text for path, text in zip(paths, texts, strict=True) if "encodings" not in path.parts]
    training = [text for index, text in enumerate(texts) if index % HELD_OUT_EVERY]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(training, vocab_size=VOCABULARY, show_progress=False)
    held_out = [each.ids for each in tokenizer.encode_batch(texts[::HELD_OUT_EVERY])]
    files = [ids for ids in held_out if len(ids) > 8 * PROMPT_TOKENS]
    order = random.Random(0)
    cuts = [
        (ids, order.randrange(len(ids) - PROMPT_TOKENS)) for ids in order.choices(files, k=PROMPTS)
    ]
    tokens = [token for each in tokenizer.encode_batch(training) for token in each.ids]
    return torch.tensor(tokens), [ids[start : start + PROMPT_TOKENS] for ids, start in cuts]


def batch_loss(model: Any, module: MtpModule, ids: Tensor) -> Tensor:
    """The model learns the text, and the MTP layer learns the model, at each depth."""
    hidden = model.model(ids, use_cache=False).last_hidden_state
    logits = model.lm_head(hidden)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    teacher = logits.detach().float().softmax(-1)
    embeds = model.model.embed_tokens(ids)
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    for depth in range(1, DRAFTS + 1):
        rotary = model.model.rotary_emb(hidden, positions[:, depth:])
        hidden = module(embeds[:, depth:], hidden[:, :-1], rotary)
        guesses = model.lm_head(hidden).flatten(0, 1)
        loss = loss + F.cross_entropy(guesses, teacher[:, depth:].flatten(0, 1)) / DRAFTS
    return loss


def train(tokens: Tensor, layers: int, seconds: float, folder: Path) -> None:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).to(tokens.device)
    module = MtpModule(model).to(tokens.device)
    weights = [*model.parameters(), *module.parameters()]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    windows = tokens.unfold(0, SEQUENCE_TOKENS, 1)
    start, updates = time.monotonic(), 0
    while (share := (time.monotonic() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(share / WARM_UP_SHARE, 1 - share)
        chosen = torch.randint(len(windows), (SEQUENCES,), device=tokens.device)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = batch_loss(model, module, windows[chosen])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        updates += 1
        if updates == 1:  # which loaded and planned the kernels
            start = time.monotonic()
    epochs = updates * SEQUENCES * SEQUENCE_TOKENS / len(tokens)
    print(f"{updates} updates, {epochs:.1f} times over {len(tokens)} tokens")
    save_checkpoint(model.bfloat16(), [module], folder)


def measure(
    results: timing.Results, folder: Path, prompts: list[list[int]], **settings: Any
) -> None:
    """One prompt at a time, prefill included."""
    decoders = [
        SpeculativeDecoder.from_pretrained(folder, SpeculativeConfig(max_draft_len=drafts))
        for drafts in (0, DRAFTS)
    ]
    for decoder in decoders:
        # The cache grows to its lasting size here, since each growth has the graphs captured again.
        decoder.generate([[0] * WARM_UP_TOKENS], 1, **settings)
        for token in (1, 2):
            decoder.generate([[token] * PROMPT_TOKENS], token * NEW_TOKENS, **settings)
    runs = []
    for prompt in prompts:
        seconds, outputs = [], []
        for decoder in decoders:
            torch.cuda.synchronize()
            start = time.perf_counter()
            outputs.append(decoder.generate([prompt], NEW_TOKENS, **settings))
            seconds.append(time.perf_counter() - start)
        runs.append((*seconds, outputs[1].stats.steps, is_looping(outputs[1].tokens[0])))

    mode = "sampled" if settings else "greedy"
    for label, chosen in (("all", runs), ("not looping", [run for run in runs if not run[-1]])):
        if chosen:
            plain, drafted, steps, _ = map(sum, zip(*chosen, strict=True))
            tokens = len(chosen) * NEW_TOKENS
            row: dict[str, Any] = {"mode": mode, "replies": f"{label}: {len(chosen)}"}
            row["tokens a step"] = (tokens - len(chosen)) / steps
            row |= {"no drafts, tokens/s": tokens / plain, "drafts, tokens/s": tokens / drafted}
            results.add({**row, "speed-up": plain / drafted})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=timing.positive, default=32, help="Llama-3-8B has 32")
    parser.add_argument("--folder", type=Path, default=Path("results"), help="keeps the models")
    parser.add_argument("--seconds", type=timing.positive, default=120, help="of training")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    arguments = parser.parse_args()
    results = timing.Results(arguments.json)
    tokens, prompts = read_corpus()
    folder = arguments.folder / f"small-llama-{arguments.layers}-layers-{arguments.seconds}s"
    if not (folder / "config.json").exists():
        train(tokens.cuda(), arguments.layers, arguments.seconds, folder)
    measure(results, folder, prompts)
    measure(results, folder, prompts[: PROMPTS // 3], do_sample=True, temperature=0.7, seed=0)


if __name__ == "__main__":
    main()
