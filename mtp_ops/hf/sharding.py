"""Leaves each rank its part of a model and of its drafter, in place."""

import dataclasses
import enum
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from mtp_ops.config.speculative import SpeculativeConfig
from mtp_ops.hf import gated_delta, plain_generate
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.families import family_of
from mtp_ops.layers.quantization.linear import PackedModule, is_quantized
from mtp_ops.layers.quantization.sharded_linear import shard_experts, shard_linear
from mtp_ops.ops.quantized.records import GROUP_SIZES
from mtp_ops.parallel.collectives import all_reduce
from mtp_ops.parallel.cpu_group import cpu_group_of
from mtp_ops.parallel.groups import check_own_gpus
from mtp_ops.parallel.layers import COLUMN_MULTIPLE, DataParallelHead, OutputShardedLinear, copy_of
from mtp_ops.runtime import caller
from mtp_ops.runtime.checksum import checksum

# The attribute in which a model or a drafter keeps the checksum of its whole weights.
_UNCUT = "_uncut_checksum"
# The attribute that marks a module whose own weights have been cut.
_IS_CUT = "_is_cut"


class Mode(enum.Enum):
    INDEPENDENT = enum.auto()  # nothing is shared
    TENSOR_PARALLEL = enum.auto()  # the same requests; layers and head are sharded
    SHARED_HEAD = enum.auto()  # requests of its own; only the head is sharded


class _SharedHead(DataParallelHead):
    """In a compiled step all ranks have as many rows. Elsewhere they agree on a size each time."""

    def __init__(self, linear: nn.Linear, group: ProcessGroup) -> None:
        super().__init__(linear, group, max_rows=1)

    def _padded_size(self, rows: int) -> int:
        if torch.compiler.is_compiling():
            return rows
        return cpu_group_of(self.group).most("running the LM head", rows)[0]


class _RowShardedLinear(nn.Module):
    """The input is already this rank's features."""

    def __init__(self, linear: Any, inputs: slice, group: ProcessGroup) -> None:
        super().__init__()
        self.bias, linear.bias = copy_of(linear.bias), None  # It is added once, after the sum.
        self.shard, self.group = shard_linear(linear, slice(None), inputs), group

    def forward(self, input: Tensor) -> Tensor:
        total = all_reduce(self.shard(input), self.group)
        return total if self.bias is None else total + self.bias


class _ShardedMixture(nn.Module):
    """Routed and shared experts give parts of one sum, so a single all-reduce serves them all."""

    def __init__(self, mixture: nn.Module, group: ProcessGroup) -> None:
        super().__init__()
        self.shard, self.group = mixture, group

    def forward(self, hidden: Tensor) -> Tensor:
        return all_reduce(self.shard(hidden), self.group)


@dataclasses.dataclass(frozen=True)
class Sharding:
    mode: Mode = Mode.INDEPENDENT
    group: Any = None  # None if the ranks are independent

    @classmethod
    def asked_for(cls, config: SpeculativeConfig, group: ProcessGroup | None) -> "Sharding":
        if group is not None and not config.enable_attention_dp:
            return cls(Mode.TENSOR_PARALLEL, group)
        if group is not None and config.enable_lm_head_tp_in_adp and group.size() > 1:
            return cls(Mode.SHARED_HEAD, group)
        return cls()

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Sharding":
        head = getattr(model, "lm_head", None)
        for part in head.modules() if isinstance(head, nn.Module) else ():  # it may be wrapped
            if isinstance(part, _SharedHead):
                return cls(Mode.SHARED_HEAD, part.group)
            if isinstance(part, OutputShardedLinear):
                return cls(Mode.TENSOR_PARALLEL, part.group)
        return cls()

    def check_config(self, config: SpeculativeConfig) -> None:
        shares_head = config.enable_attention_dp and config.enable_lm_head_tp_in_adp
        if self.mode is Mode.INDEPENDENT:
            if shares_head:
                caller.warn(
                    "enable_lm_head_tp_in_adp does nothing on one rank; pass from_pretrained a "
                    "device_mesh with several."
                )
        elif Sharding.asked_for(config, self.group) != self:
            loaded = "with" if self.mode is Mode.SHARED_HEAD else "without"
            raise ValueError(
                f"the model was sharded {loaded} enable_attention_dp and enable_lm_head_tp_in_adp, "
                f"so the config must say the same"
            )

    def check_model(self, config: Any) -> None:
        """By the model's config, so that a misfit is refused before a long load."""
        if self.mode is not Mode.TENSOR_PARALLEL:
            return
        for heads in family_of(config).sharded_heads().values():
            if (count := getattr(config, heads.setting)) < self.group.size():
                raise ValueError(
                    f"each of the {self.group.size()} ranks needs a {heads.noun}, but "
                    f"{heads.setting} is {count}"
                )
        least = COLUMN_MULTIPLE * self.group.size()
        if family_of(config).has_experts and config.moe_intermediate_size < least:
            raise ValueError(
                f"each of the {self.group.size()} ranks needs {COLUMN_MULTIPLE} features of an "
                f"expert, but moe_intermediate_size is {config.moe_intermediate_size}"
            )

    def check_adapters(self, has_adapters: object) -> None:
        if self.mode is Mode.TENSOR_PARALLEL and has_adapters:
            raise ValueError(
                "a tensor-parallel model takes no peft adapter, since each rank holds only part of "
                "a layer; merge the adapter into the checkpoint, and load that"
            )

    def shard_layer(self, layer: nn.Module, config: Any) -> None:
        """Each layer is cut as soon as it is read, so that no rank ever holds the whole model."""
        self._note_whole(layer)
        if self.mode is Mode.TENSOR_PARALLEL:
            self._cut_layer(layer, config)

    def shard_model(self, model: PreTrainedModel) -> None:
        """The rest of a model whose layers have been through :meth:`shard_layer`."""
        trunk = model.get_decoder()
        for part in (trunk.embed_tokens, trunk.norm, model.lm_head):
            self._note_whole(part)
        parts = (trunk.embed_tokens, *trunk.layers, trunk.norm, model.lm_head)
        setattr(model, _UNCUT, [vars(part).pop(_UNCUT, None) for part in parts])
        if self.mode is Mode.TENSOR_PARALLEL and self.group.size() > 1:
            plain_generate.guard(model, cpu_group_of(self.group))
        model.lm_head = self._head(model.lm_head)
        if self.mode is not Mode.INDEPENDENT:
            model.save_pretrained = refuse_to_save

    def shard_drafter(self, modules: Sequence[Drafter], config: Any) -> None:
        """Only an MTP module's layer is cut. Other drafters' layers stay whole."""
        for module in modules:
            self._note_whole(module)
            if head := getattr(module, "lm_head", None):
                module.lm_head = self._head(head)
            if isinstance(module, MtpModule) and self.mode is Mode.TENSOR_PARALLEL:
                self._cut_layer(module.layer, config)
                module.stem.eh_proj = self._head(module.stem.eh_proj)

    def largest_state_ratio(self, config: Any) -> Fraction:
        """Returns the largest rank's recurrent state over this one's, which follows their heads."""
        for heads in family_of(config).sharded_heads().values():
            if heads.is_recurrent and self.mode is Mode.TENSOR_PARALLEL:
                count = getattr(config, heads.setting)
                own = self._part(count, 1)
                return Fraction(-(-count // self.group.size()), own.stop - own.start)
        return Fraction(1)

    def _note_whole(self, module: nn.Module) -> None:
        """Once they are cut, the ranks can no longer compare these weights."""
        if self.group is not None and self.group.size() > 1:
            setattr(module, _UNCUT, checksum(module.state_dict().values()))

    def _head(self, linear: nn.Linear) -> Any:
        if self.mode is Mode.INDEPENDENT:
            return linear
        kind = _SharedHead if self.mode is Mode.SHARED_HEAD else OutputShardedLinear
        return kind(linear, self.group)

    def _cut_layer(self, layer: Any, config: Any) -> None:
        """Parts with heads are cut between those, and the others between their ``_unit``s."""
        family = family_of(config)
        counts, quantized, plan = {}, is_quantized(layer), family.sharding_plan()
        for name, heads in family.sharded_heads().items():
            counts[name] = getattr(config, heads.setting)
            if heads.is_recurrent and hasattr(layer, name):
                mixer = layer.get_submodule(name)
                for path in gated_delta.keep_key_heads(mixer, self._part(counts[name], 1)):
                    setattr(mixer.get_submodule(path), _IS_CUT, True)
        for name, linear in list(layer.named_modules()):
            if name in plan.by_output + plan.by_input:
                size = linear.out_features if name in plan.by_output else linear.in_features
                count = counts.get(name.partition(".")[0])
                own = self._part(size, size // count if count else self._unit(size, quantized))
                if name in plan.by_output:
                    layer.set_submodule(name, _marked(shard_linear(linear, own, slice(None))))
                else:
                    layer.set_submodule(name, _marked(_RowShardedLinear(linear, own, self.group)))
        if hasattr(layer.mlp, "experts"):
            self._cut_experts(layer.mlp, config.moe_intermediate_size, quantized)
            layer.mlp = _ShardedMixture(layer.mlp, self.group)

    def _cut_experts(self, mixture: Any, size: int, quantized: bool) -> None:
        """The router stays whole. All ranks give it one input, and so pick the same experts."""
        own = self._part(size, self._unit(size, quantized))
        mixture.experts = _marked(shard_experts(mixture.experts, own))
        for shared in (part for part in mixture.children() if hasattr(part, "up_proj")):
            size, every = shared.up_proj.out_features, slice(None)
            own = self._part(size, self._unit(size, quantized))
            shared.gate_proj = _marked(shard_linear(shared.gate_proj, own, every))
            shared.up_proj = _marked(shard_linear(shared.up_proj, own, every))
            shared.down_proj = _marked(shard_linear(shared.down_proj, every, own))

    def _unit(self, size: int, quantized: bool) -> int:
        """Returns the largest group that leaves no rank empty, or else the kernels' vector."""
        fitting = [unit for unit in GROUP_SIZES if quantized and size >= unit * self.group.size()]
        return max(fitting, default=COLUMN_MULTIPLE)

    def _part(self, size: int, unit: int) -> slice:
        """As even as whole units allow."""
        rank, ranks, units = dist.get_rank(self.group), self.group.size(), -(-size // unit)
        return slice(units * rank // ranks * unit, units * (rank + 1) // ranks * unit)


def refuse_to_save(*_: object, **__: object) -> None:
    raise RuntimeError("a sharded model cannot be saved: this rank holds only part of its weights")


def heads_of(model: PreTrainedModel, modules: Sequence[nn.Module]) -> list[nn.Module]:
    owners: tuple[Any, ...] = (model, *modules)
    return [owner.lm_head for owner in owners if getattr(owner, "lm_head", None) is not None]


def _marked(cut: nn.Module) -> nn.Module:
    for part in cut.modules():
        setattr(part, _IS_CUT, True)
    return cut


def identity(model: PreTrainedModel, modules: Sequence[Drafter]) -> dict[str, Any]:
    """What tells a sharded model from another, for the ranks to agree on. All must call this."""
    check_own_gpus(Sharding.of(model).group, model.device)
    settings = {
        f"the model's {name}": value
        for name, value in model.config.to_dict().items()
        if not name.startswith("_") and name not in ("dtype", "transformers_version")
    }
    return {
        "the model's dtype": model.dtype,
        "the model's device type": model.device.type,
        **settings,
        "the checksum of the model's weights": getattr(model, _UNCUT, None),
        "the drafter's modules": [type(module).__name__ for module in modules],
        "the drafter's aux layers, head and d2t": [module.identity() for module in modules],
        "the checksum of the drafter's weights": [getattr(each, _UNCUT, None) for each in modules],
        **replicated(model, modules),
    }


def replicated(model: PreTrainedModel, modules: Sequence[nn.Module]) -> dict[str, Any]:
    """The weights that each tensor-parallel rank holds whole, such as the embedding, as they are
    now. The ranks agree on this at each generation, since an adapter may have been merged in.
    """
    if Sharding.of(model).mode is not Mode.TENSOR_PARALLEL:
        return {}  # each rank's own layers serve only its own requests
    whole = [
        weight
        for owner in (model, *modules)
        for part in owner.modules()
        if not (_IS_CUT in vars(part) or isinstance(part, OutputShardedLinear))
        for weight in _own_weights(part)
    ]
    return {"the checksum of the weights that are not sharded": checksum(whole)}


def _own_weights(module: nn.Module) -> list[Tensor]:
    packed = module.buffers(recurse=False) if isinstance(module, PackedModule) else ()
    return [*module.parameters(recurse=False), *packed]
