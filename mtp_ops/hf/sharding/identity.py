"""What ranks compare, so that none adds up the parts of different models."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mtp_ops.hf.adapting.layers import picks_from_keys
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.sharding.base import whole_weights
from mtp_ops.hf.sharding.expert_parallel import SharedMixture
from mtp_ops.hf.sharding.modes import Mode, Sharding
from mtp_ops.hf.sharding.origin import origin_of
from mtp_ops.parallel.cpu_group import cpu_group_of
from mtp_ops.parallel.groups import check_own_gpus
from mtp_ops.runtime.checksum import checksum

_STAGE = "comparing files"


def as_loaded(model: PreTrainedModel, modules: Sequence[Drafter]) -> dict[str, Any]:
    """Returns what tells a sharded model from another. All ranks must call this."""
    group = Sharding.of(model).group
    check_own_gpus(group, model.device)
    settings = {
        f"the model's {name}": value
        for name, value in model.config.to_dict().items()
        if not name.startswith("_") and name not in ("dtype", "transformers_version")
    }
    own, drafters = origin_of(model), list(map(origin_of, modules))
    hashes = sorted({name for each in (own, *drafters) for name in each.hashes or ()})
    # Only a hub cache knows them, and some rank may have a plain copy of the same files.
    known = [each.hashes is not None for each in (own, *drafters)]
    are_comparable = all(each == known for each in cpu_group_of(group).exchange(_STAGE, known))
    return {
        "the model's dtype": model.dtype,
        "the model's device type": model.device.type,
        **settings,
        "the checksum of the model's weights": own.checksum,
        "the drafter's modules": [type(module).__name__ for module in modules],
        "the drafter's aux layers, head and d2t": [module.identity() for module in modules],
        "the checksum of the drafter's weights": [each.checksum for each in drafters],
        "the names, shapes and dtypes in the files": [each.headers for each in (own, *drafters)],
        "the SHA-256 of the files": hashes if are_comparable else None,
        "a sample of the files' weights": [each.samples for each in (own, *drafters)],
        **_replicated(model, modules),
    }


def as_now(model: PreTrainedModel, modules: Sequence[Drafter]) -> dict[str, Any]:
    """Returns what the ranks agree on at each generation."""
    owners: tuple[Any, ...] = (model, *modules)
    heads = [owner.lm_head for owner in owners if getattr(owner, "lm_head", None) is not None]
    altered = [not picks_from_keys(head) for head in heads]
    routers = [part.gate for part in model.modules() if isinstance(part, SharedMixture)]
    return {
        # These two size the messages between ranks.
        "the model's dtype": model.dtype,
        "the routers' top_k": [getattr(router, "top_k", None) for router in routers],
        "whether each LM head has a hook or a wrapper": altered,
        **_replicated(model, modules),
    }


def _replicated(model: PreTrainedModel, modules: Sequence[nn.Module]) -> dict[str, Any]:
    """Covers what each tensor-parallel rank holds whole, since an adapter may be merged into it."""
    if Sharding.of(model).mode is not Mode.TENSOR_PARALLEL:
        return {}  # A rank's whole weights serve only its own requests.
    whole = [weight for owner in (model, *modules) for weight in whole_weights(owner)]
    return {"the checksum of the weights that are not sharded": checksum(whole)}
