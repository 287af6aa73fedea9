"""Cuts a layer's attention, recurrence, MLP and experts between ranks with the same requests."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from mtp_ops.hf.checkpoints.parts import Part
from mtp_ops.hf.families import family_of
from mtp_ops.hf.sharding.base import Cutter, mark_cut
from mtp_ops.hf.sharding.expert_parallel import has_experts
from mtp_ops.layers.quantization.experts import QuantizedExperts
from mtp_ops.layers.quantization.sharded_linear import as_shard
from mtp_ops.layers.quantization.window import length_of, shifted
from mtp_ops.ops.quantized.records import GROUP_SIZES
from mtp_ops.parallel.collectives import all_reduce
from mtp_ops.parallel.layers import COLUMN_MULTIPLE
from mtp_ops.runtime.sizes import ceil_div


class _RowShardedLinear(nn.Module):
    """The input is already this rank's features."""

    def __init__(self, linear: Any, group: ProcessGroup) -> None:
        super().__init__()
        linear.requires_grad_(False)
        self.bias, linear.bias = linear.bias, None  # It is added once, after the sum.
        self.shard, self.group = mark_cut(as_shard(linear)), group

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


class TensorParallel(Cutter):
    """Parts with heads are cut between those, and every expert along its inner features.

    Routers stay whole. All ranks give them one input, and so pick the same experts.
    """

    def __init__(self, config: Any, group: ProcessGroup) -> None:
        super().__init__(config, group)
        self._family = family_of(config)
        self._heads = self._family.sharded_heads()

    def check(self, layers: list[Any]) -> None:
        config, ranks = self.config, self.group.size()
        for heads in self._heads.values():
            if (count := getattr(config, heads.setting)) < ranks:
                raise ValueError(
                    f"each of the {ranks} ranks needs a {heads.noun}, but {heads.setting} is "
                    f"{count}"
                )
        if self._family.has_experts and config.moe_intermediate_size < COLUMN_MULTIPLE * ranks:
            raise ValueError(
                f"each of the {ranks} ranks needs {COLUMN_MULTIPLE} features of an expert, but "
                f"moe_intermediate_size is {config.moe_intermediate_size}"
            )

    def parts(self, layer: Any, quantized: bool) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        for path, linear, by_output in self._linears(layer):
            size = linear.out_features if by_output else linear.in_features
            if heads := self._heads.get(path.partition(".")[0]):
                own = self.share(size, size // getattr(self.config, heads.setting))
            else:
                own = self._features(size, quantized)
            if by_output:
                parts |= {key: Part((own,)) for key, _ in linear.named_parameters(path)}
            else:
                parts[f"{path}.weight"] = Part(columns=own)
        for path, mixer in self._mixers(layer):
            parts |= {f"{path}.{key}": part for key, part in self._mixer_parts(mixer).items()}
        if has_experts(layer):
            own = self._features(self.config.moe_intermediate_size, quantized)
            parts["mlp.experts.gate_up_proj"] = Part((own,))
            parts["mlp.experts.down_proj"] = Part(columns=own)
        return parts

    def finish(self, layer: Any) -> None:
        for path, linear, by_output in list(self._linears(layer)):
            if by_output or (has_experts(layer) and path.startswith("mlp.")):
                layer.set_submodule(path, mark_cut(as_shard(linear)))
            else:
                layer.set_submodule(path, _RowShardedLinear(linear, self.group))
        for _, mixer in self._mixers(layer):
            self._finish_mixer(mixer)
        if has_experts(layer):
            experts = mark_cut(layer.mlp.experts).requires_grad_(False)
            if not isinstance(experts, QuantizedExperts):
                experts.intermediate_dim = experts.down_proj.shape[2]
            layer.mlp = _ShardedMixture(layer.mlp, self.group)

    def largest_state_ratio(self) -> Fraction:
        """Returns the largest rank's recurrent state over this one's, which follows their heads."""
        for heads in self._heads.values():
            if heads.is_recurrent:
                count = getattr(self.config, heads.setting)
                return Fraction(ceil_div(count, self.group.size()), length_of(self.share(count)))
        return Fraction(1)

    def _linears(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        """Yields the path of each linear to cut, that linear, and whether by its outputs."""
        by_output, by_input = self._family.sharding_plan()
        for name, shared in layer.mlp.named_children():
            if hasattr(shared, "up_proj"):
                by_output += f"mlp.{name}.gate_proj", f"mlp.{name}.up_proj"
                by_input += (f"mlp.{name}.down_proj",)
        for path, linear in layer.named_modules():
            if path in by_output + by_input:
                yield path, linear, path in by_output

    def _features(self, size: int, quantized: bool) -> slice:
        """Cuts between the largest groups that leave no rank empty, or the kernels' vectors."""
        fitting = [unit for unit in GROUP_SIZES if quantized and size >= unit * self.group.size()]
        return self.share(size, max(fitting, default=COLUMN_MULTIPLE))

    def _mixers(self, layer: Any) -> list[tuple[str, Any]]:
        names = (name for name, heads in self._heads.items() if heads.is_recurrent)
        return [(name, getattr(layer, name)) for name in names if hasattr(layer, name)]

    def _mixer_parts(self, mixer: Any) -> dict[str, Part]:
        """Cuts the convolution, its input and the decays to some key heads and their values."""
        keys, values, decays = (
            self.share(size, size // mixer.num_k_heads)
            for size in (mixer.key_dim, mixer.value_dim, mixer.num_v_heads)
        )
        # The channels are all queries, all keys and then all values, so a rank has three ranges.
        channels = Part((keys, shifted(keys, mixer.key_dim), shifted(values, 2 * mixer.key_dim)))
        parts = {"conv1d.weight": channels, "A_log": Part((decays,)), "dt_bias": Part((decays,))}
        if hasattr(mixer, "in_proj_qkv"):  # Qwen3-Next's lies head by head, as the plan cuts it.
            parts["in_proj_qkv.weight"] = channels
        return parts

    def _finish_mixer(self, mixer: Any) -> None:
        conv = mixer.conv1d
        for part in (mixer, conv):
            for weight in mark_cut(part, recurse=False).parameters(recurse=False):
                weight.requires_grad_(False)
        if hasattr(mixer, "in_proj_qkv"):
            mixer.in_proj_qkv = mark_cut(as_shard(mixer.in_proj_qkv))
        # transformers' own forward reads these sizes too.
        mixer.num_k_heads = length_of(self.share(mixer.num_k_heads))
        mixer.num_v_heads, mixer.conv_dim = len(mixer.A_log), len(conv.weight)
        mixer.key_dim = mixer.num_k_heads * mixer.head_k_dim
        mixer.value_dim = mixer.num_v_heads * mixer.head_v_dim
        conv.in_channels = conv.out_channels = conv.groups = mixer.conv_dim
