"""One training run, from the prompts to the acceptance of the saved drafter."""

import dataclasses
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.engine.outputs import Statistics
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.checkpoints.loading import load_model
from mtp_ops.hf.checkpoints.target import family_in
from mtp_ops.hf.decoder import SpeculativeDecoder
from mtp_ops.hf.drafters import untrained
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.requests.padding import with_full_mask
from mtp_ops.training import data, saving
from mtp_ops.training.loop import Trainer
from mtp_ops.training.replies import write_replies
from mtp_ops.training.settings import TrainingSettings
from mtp_ops.training.workspace import Workspace

_SAVED_FILE = "saved.json"
_FOR_REPLIES = ("--model", "--reply-tokens", "--seed")


class Trained(NamedTuple):
    folder: Path  # It is not the output folder, if that changed meanwhile.
    held_out: list[list[int]]
    written_tokens: int
    trained_tokens: int
    steps: int


def train(settings: TrainingSettings, workspace: Workspace, device: str | None) -> Trained:
    """Raises ValueError for faulty data before it loads the model.

    The workspace is left for the caller to remove. Until then, a saved drafter is not made again.
    """
    tokenizer = _tokenizer_of(settings)
    prompts = data.read_prompts(settings, tokenizer)
    if prompts.too_long:
        print(f"{prompts.too_long} prompts are longer than --prompt-tokens, and are left out.")
    if (saved := workspace.read_json(_SAVED_FILE)) is not None:
        workspace.start(*_description(settings, prompts.training))
        return Trained(workspace.output, prompts.held_out, *saved)
    decoder = _open(settings.model, SpeculativeConfig(decoding_type="NGram"), device)
    model = decoder.model.requires_grad_(False)
    workspace.start(*_description(settings, prompts.training))
    texts = write_replies(decoder, prompts.training, settings, workspace)
    decoder.close()

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        module = _new_drafter(model, settings)
    trainer = Trainer(model, module, texts, settings)
    trainer.run(workspace)
    output, batches, config = workspace.output, trainer.batches, model.config
    del decoder, model, trainer  # The model is saved as it was stored, and so is read again.
    folder = saving.save(module, config, lambda: load_model(settings.model), tokenizer, output)
    trained_tokens = sum(texts[index].reply_length for batch in batches for index in batch)
    counts = sum(text.reply_length for text in texts), trained_tokens, len(batches)
    if folder == output:
        workspace.write_json(_SAVED_FILE, counts)
    return Trained(folder, prompts.held_out, *counts)


def acceptance(
    folder: Path, prompts: list[list[int]], new_tokens: int, device: str | None
) -> dict[str, Statistics]:
    """Counts the greedy steps of the folder's drafter, and of n-gram lookup with as many drafts."""
    decoder = _open(folder, SpeculativeConfig(adaptive_draft_len=False), device, compile=False)
    lookup = SpeculativeConfig(decoding_type="NGram", max_draft_len=decoder.config.max_draft_len)
    decoders = {
        decoder.mtp_modules[0].kind: decoder,
        "n-grams": SpeculativeDecoder(decoder.model, lookup, compile=False),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Draft acceptance is near zero")
        return {
            name: each.generate(with_full_mask(prompts), new_tokens).stats
            for name, each in decoders.items()
        }


def _open(
    source: str | Path, config: SpeculativeConfig, device: str | None, compile: bool = True
) -> SpeculativeDecoder:
    """Most CPUs multiply 16-bit floats several times slower, and gain little from compiling."""
    on_gpu = torch.cuda.is_available() if device is None else not device.startswith("cpu")
    dtype = None if on_gpu else torch.float32
    decoder = SpeculativeDecoder.from_pretrained(source, config, dtype, device, compile and on_gpu)
    decoder.model.generation_config.num_beams = None  # The decoder would refuse a search.
    return decoder


def _tokenizer_of(settings: TrainingSettings) -> Any:
    folder = Folder(settings.model, {})
    if not (family := family_in(folder)).layouts:
        raise ValueError(f"drafters for {folder.settings['model_type']} are not trained here")
    if family.has_experts and settings.drafter == "mtp":
        raise ValueError(
            f"{settings.model} has experts, as its MTP layer would, and those are not trained "
            f"here; train a block drafter with --drafter dspark"
        )
    if (tokenizer := folder.tokenizer()) is None:
        raise ValueError(f"{settings.model} has no tokenizer, which the prompts need")
    return tokenizer


def _new_drafter(model: Any, settings: TrainingSettings) -> Drafter:
    if settings.drafter == "mtp":
        return untrained.new_mtp_module(model)
    has_markov_head = settings.drafter == "dspark"
    return untrained.new_block_module(model, settings.layers, settings.block_size, has_markov_head)


def _description(
    settings: TrainingSettings, prompts: list[list[int]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns what decides the replies, and then the training. Files may move, so tokens count."""
    options = {f"--{k.replace('_', '-')}": v for k, v in dataclasses.asdict(settings).items()}
    del options["--data"], options["--held-out"]
    digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16]
    return {name: options.pop(name) for name in _FOR_REPLIES} | {"the prompts": digest}, options
