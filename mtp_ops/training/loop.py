"""Updates a drafter's weights, step by step, and goes on from the last saved step."""

import contextlib
import dataclasses
import itertools
import math
import random
import time
from typing import Any

import torch
from tqdm.auto import tqdm

from mtp_ops.hf.adapting import adapter
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.runtime import interrupts
from mtp_ops.spec_decode.models import BlockDraftModule
from mtp_ops.training import losses
from mtp_ops.training.replies import Text
from mtp_ops.training.settings import TrainingSettings
from mtp_ops.training.teacher import Lesson, Teacher
from mtp_ops.training.workspace import Workspace

_WARM_UP_SHARE = 0.05
_WEIGHT_DECAY, _BETAS, _MAX_GRADIENT_NORM = 0.1, (0.9, 0.98), 1.0
_SAVE_SECONDS = 120  # The clock decides when to save, and nothing of the result.


def plan_batches(texts: list[Text], settings: TrainingSettings) -> list[list[int]]:
    """Returns the texts of each step. Each epoch has an order of its own."""
    shuffler = random.Random(settings.seed)
    epochs = (shuffler.sample(range(len(texts)), len(texts)) for _ in itertools.count())
    order = itertools.chain.from_iterable(epochs)
    batches: list[list[int]] = []
    left = math.inf if settings.steps else settings.trained_tokens
    while left > 0 and len(batches) != settings.steps:
        batch, tokens = [], 0
        while tokens < min(settings.batch_tokens, left):
            batch.append(next(order))
            tokens += texts[batch[-1]].reply_length
        batches.append(batch)
        left -= tokens
    return batches


class Trainer:
    """Changes ``module`` in place. The model is frozen."""

    def __init__(
        self, model: Any, module: Drafter, texts: list[Text], settings: TrainingSettings
    ) -> None:
        self._module, self._texts, self._seed = module, texts, settings.seed
        target, drafter = adapter.adapt(model, [module])
        embed = drafter[0].embed  # Autocast would not join its fp16 with fp32.
        self._parts: Any = dataclasses.replace(drafter[0], embed=lambda ids: embed(ids).float())
        self._teacher = Teacher(model, self._parts.aux_layers, texts)
        # With few replies, scoring the whole vocabulary would take most of the time.
        ids = {token for text in texts for token in text.tokens[text.prompt_length :]}
        self._ids = torch.tensor(sorted(ids), device=model.device)
        self._head = model.lm_head.weight[self._ids].float()
        self._mixes_precision = model.dtype != torch.float32

        self.batches, self.done = plan_batches(texts, settings), 0
        self._peak_rate = settings.peak_rate(target.hidden_size)
        weights = list(module.parameters())
        groups = [
            {"params": [each for each in weights if each.dim() > 1], "weight_decay": _WEIGHT_DECAY},
            {"params": [each for each in weights if each.dim() == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=_BETAS, fused=True)

    def run(self, workspace: Workspace) -> None:
        if (state := workspace.load_state()) is not None:
            self._module.load_state_dict(state["drafter"])
            self._optimizer.load_state_dict(state["optimizer"])
            self.done = state["steps"]
        steps, saved_at, right = len(self.batches), time.monotonic(), None
        with tqdm(total=steps, initial=self.done, desc="Training", unit="step") as bar:
            try:
                while self.done < steps:
                    share = self.step()
                    right = share if right is None else right + (share - right) / 20
                    bar.set_postfix_str(f"{right:.0%} of first drafts right", refresh=False)
                    bar.update()
                    if time.monotonic() - saved_at > _SAVE_SECONDS:
                        self._save(workspace)
                        saved_at = time.monotonic()
            except KeyboardInterrupt:
                self._save(workspace)
                raise
        # If the folder cannot be written, the drafter still has to reach a place that can.
        with contextlib.suppress(OSError, RuntimeError):
            self._save(workspace)

    @torch.enable_grad()
    def step(self) -> float:
        """Returns the share of first drafts that were right."""
        batch, share = self.batches[self.done], self.done / len(self.batches)
        generator = torch.Generator().manual_seed((self._seed << 32) + self.done)
        tokens, rights = sum(self._texts[index].reply_length for index in batch), []
        self._optimizer.zero_grad()
        for index in batch:
            loss = self._loss(self._teacher.lesson(index), generator)
            (loss.total / tokens).backward()
            rights.append(loss.right)
        norm = torch.nn.utils.clip_grad_norm_(self._module.parameters(), _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise ValueError(
                f"the gradient of step {self.done + 1} is not finite; resume with a lower "
                f"--learning-rate, or check that the model does not overflow"
            )
        warm_up = (self.done + 1) / (len(self.batches) * _WARM_UP_SHARE)
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak_rate * min(warm_up, 1 - share)
        with interrupts.deferred():
            self._optimizer.step()
            self.done += 1
        return torch.stack(rights).mean().item()

    def _loss(self, lesson: Lesson, generator: torch.Generator) -> losses.Loss:
        parts = self._parts
        with torch.autocast(self._ids.device.type, torch.bfloat16, self._mixes_precision):
            if isinstance(parts, BlockDraftModule):
                anchors = losses.draw_anchors(parts, lesson, generator)
                guesses = losses.block_guesses(parts, lesson, anchors, self._ids)
            else:
                guesses = losses.mtp_guesses(parts, lesson)
            return losses.loss_of(guesses, lesson, self._head)

    def _save(self, workspace: Workspace) -> None:
        parts = {"drafter": self._module.state_dict(), "optimizer": self._optimizer.state_dict()}
        workspace.save_state({"steps": self.done, **parts})
