"""Decides what the ranks share, and loads each part of a model accordingly."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf.checkpoints.parts import STACKS, Part
from mtp_ops.hf.checkpoints.weights import Fill
from mtp_ops.hf.families import family_of
from mtp_ops.hf.integration import plain_generate
from mtp_ops.hf.sharding.base import Cutter, mark_cut
from mtp_ops.hf.sharding.expert_parallel import ExpertParallel, group_of_experts, has_experts
from mtp_ops.hf.sharding.origin import note_origin
from mtp_ops.hf.sharding.tensor_parallel import TensorParallel
from mtp_ops.parallel.collectives import common_rows
from mtp_ops.parallel.cpu_group import cpu_group_of
from mtp_ops.parallel.groups import Shard
from mtp_ops.parallel.layers import DataParallelHead, OutputShardedLinear
from mtp_ops.runtime import caller


class Mode(enum.Enum):
    INDEPENDENT = enum.auto()  # Nothing is shared.
    TENSOR_PARALLEL = enum.auto()  # All have the same requests, and cut the layers and the head.
    DATA_PARALLEL = enum.auto()  # Each has its own requests. They share the experts or the head.


class _SharedHead(DataParallelHead):
    def __init__(self, linear: nn.Linear, group: ProcessGroup) -> None:
        super().__init__(linear, group, max_rows=1)

    def _padded_size(self, rows: int) -> int:
        return common_rows(rows, self.group, "running the LM head")


@dataclasses.dataclass(frozen=True)
class Sharding:
    mode: Mode = Mode.INDEPENDENT
    group: Any = None  # It is None if the ranks are independent.
    cuts_head: bool = False
    shares_experts: bool = False  # Each rank holds some of them whole.

    @classmethod
    def asked_for(
        cls, config: SpeculativeConfig, group: ProcessGroup | None, model: PreTrainedModel
    ) -> "Sharding":
        """The model may still be blank."""
        if group is None:
            return cls()
        if not family_of(model.config).can_shard:
            if not config.enable_attention_dp or config.enable_lm_head_tp_in_adp:
                raise ValueError(
                    f"{model.config.model_type} does not run tensor-parallel, nor with a shared LM "
                    f"head; set enable_attention_dp alone, so that each rank has the whole model"
                )
            return cls()
        if not config.enable_attention_dp:
            return cls(Mode.TENSOR_PARALLEL, group, cuts_head=True)
        shared = config.enable_lm_head_tp_in_adp, any(map(has_experts, model.get_decoder().layers))
        return (
            cls(Mode.DATA_PARALLEL, group, *shared) if any(shared) and group.size() > 1 else cls()
        )

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Sharding":
        if not isinstance(head := getattr(model, "lm_head", None), nn.Module):
            return cls()
        of_experts = group_of_experts(model)
        for part in head.modules():  # It may be wrapped.
            if isinstance(part, _SharedHead):
                return cls(Mode.DATA_PARALLEL, part.group, True, of_experts is not None)
            if isinstance(part, OutputShardedLinear):
                return cls(Mode.TENSOR_PARALLEL, part.group, cuts_head=True)
        return cls() if of_experts is None else cls(Mode.DATA_PARALLEL, of_experts, False, True)

    @property
    def expert_ranks(self) -> int:
        """So many ranks' rows go through this one's experts."""
        return self.group.size() if self.shares_experts else 1

    def check_config(self, config: SpeculativeConfig) -> None:
        flags = config.enable_attention_dp, config.enable_lm_head_tp_in_adp
        if self.mode is Mode.INDEPENDENT:
            if all(flags):
                caller.warn(
                    "enable_lm_head_tp_in_adp does nothing on one rank; pass from_pretrained a "
                    "device_mesh with several."
                )
        elif self.mode is Mode.TENSOR_PARALLEL:
            if config.enable_attention_dp:
                raise _other_config("without enable_attention_dp")
        elif flags != (True, self.cuts_head):
            word = "with" if self.cuts_head else "without"
            raise _other_config(f"with enable_attention_dp and {word} enable_lm_head_tp_in_adp")

    def check_adapters(self, configs: Mapping[str, Mapping[str, Any]]) -> None:
        """Takes the settings of each peft adapter."""
        if self.mode is Mode.TENSOR_PARALLEL and configs:
            raise ValueError(
                "a tensor-parallel model takes no peft adapter, since each rank holds only part of "
                "a layer; merge the adapter into the checkpoint, and load that"
            )
        for name, settings in configs.items():
            targets = settings.get("target_parameters") or ()
            if self.shares_experts and any(each.endswith(tuple(STACKS)) for each in targets):
                raise ValueError(
                    f"the peft adapter {name!r} changes routed experts, but this rank's experts "
                    f"serve all ranks; merge it into the checkpoint, and load that"
                )

    def check_drafter(self, modules: Sequence[nn.Module]) -> None:
        own = self.group if self.shares_experts else None
        if any(group_of_experts(module) not in (None, own) for module in modules):
            raise ValueError(
                "mtp_modules holds only one rank's experts, so the model must be sharded in the "
                "same way, over the same device_mesh"
            )

    def cutter(self, config: Any) -> Cutter:
        """Returns what cuts the model's layers and an MTP module's."""
        if self.mode is Mode.TENSOR_PARALLEL:
            return TensorParallel(config, self.group)
        return (ExpertParallel if self.shares_experts else Cutter)(config, self.group)

    def head_parts(self, linear: nn.Linear, prefix: str = "") -> dict[str, Part]:
        """Returns this rank's parts of a blank LM head, or of a linear that is cut like one."""
        if not self.cuts_head:
            return {}
        own = Shard.of(linear.out_features, self.group.rank(), self.group.size()).indices
        return {key: Part((own,)) for key, _ in linear.named_parameters(prefix)}

    def finish_head(self, linear: nn.Linear) -> Any:
        """Returns the layer to run for a linear that holds its :meth:`head_parts`."""
        if not self.cuts_head:
            return linear
        sizes = linear.in_features, linear.out_features
        head = self._head(nn.Linear(*sizes, bias=False, device="meta", dtype=torch.float32))
        head.weight, head.bias = linear.weight, linear.bias
        return head.requires_grad_(False)

    def finish_model(self, model: PreTrainedModel, fill: Fill) -> None:
        if self.mode is Mode.INDEPENDENT:
            return
        self.note_origin(model, fill)
        if self.mode is Mode.TENSOR_PARALLEL and self.group.size() > 1:
            plain_generate.guard(model, cpu_group_of(self.group))
        model.save_pretrained = refuse_to_save

    def finish_drafter(self, modules: Sequence[nn.Module]) -> None:
        """Cuts any head of its own. Only an MTP module has been read in part."""
        for module in modules:
            self.note_origin(module, None)
            if self.cuts_head and (head := getattr(module, "lm_head", None)):
                module.lm_head = self._head(head)

    def note_origin(self, owner: nn.Module, fill: Fill | None) -> None:
        if self.group is not None and self.group.size() > 1:
            note_origin(owner, fill)

    def largest_state_ratio(self, config: Any) -> Fraction:
        """Returns the largest rank's recurrent state over this one's."""
        cutter = self.cutter(config)
        return cutter.largest_state_ratio() if isinstance(cutter, TensorParallel) else Fraction(1)

    def _head(self, whole: Any) -> Any:
        kind = _SharedHead if self.mode is Mode.DATA_PARALLEL else OutputShardedLinear
        return mark_cut(kind(whole, self.group))


def _other_config(loaded: str) -> ValueError:
    return ValueError(f"the model was sharded {loaded}, so the config must say the same")


def refuse_to_save(*_: object, **__: object) -> None:
    raise RuntimeError("a sharded model cannot be saved: this rank holds only part of its weights")
