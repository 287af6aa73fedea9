"""The interface of a proposer, and what goes in and out of one."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mtp_ops.cache.state_cache import ModelCache
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import DraftModule, Target


class HiddenStates(NamedTuple):
    """The target's states ``[B, T, H]`` at each of its input tokens."""

    final: Tensor
    aux: tuple[Tensor, ...]  # The inputs of the proposer's `aux_layers`.


class Verified(NamedTuple):
    """What the target made of each request's newest token and drafts."""

    hidden: HiddenStates
    tokens: Tensor  # [B, at most K + 1]: the accepted ones, padded with -1
    counts: Tensor  # [B]
    nodes: Tensor | None = None  # In a tree, the input that gave each accepted token.
    # [B, 1]: the target will sample the first draft's place with it. None if all are greedy.
    noise: Noise | None = None


class Drafts(NamedTuple):
    tokens: list[Tensor]  # Blocks of columns, without the root.
    parents: Tensor | None = None  # [B, N], with the root. A chain has none.


class Proposer:
    """Drafts a chain or a tree. This base class drafts nothing, which is plain decoding."""

    # A cache entry depends on so many tokens after its own.
    lookahead_tokens = 0

    def __init__(self, target: Target, modules: Sequence[DraftModule] = (), depth: int = 0) -> None:
        self.target, self.modules, self.depth = target, modules, depth
        specs = [layer.state_spec for module in modules for layer in module.layers]
        self.cache = ModelCache(specs, depth + 1, target.dtype, target.device)
        self.aux_layers = modules[0].aux_layers if modules else ()
        # Drafting writes at most so many entries, from that of the newest token on.
        self.lookahead_entries = depth

    def prefill(
        self,
        run: CompileWrapper,
        next_tokens: Tensor,
        hidden: HiddenStates,
        metadata: AttentionMetadata,
        earlier_entries: Sequence[Tensor],
    ) -> None:
        """Fills the cache from packed prompts.

        ``next_tokens`` ``[1, N]`` follow the target's inputs. Where the next is not known yet it is
        0, and :meth:`propose` writes that entry again. ``earlier_entries[j]`` has the entry j
        places before each token's, for each j below ``lookahead_tokens``.
        """

    def propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata
    ) -> Drafts:
        """Drafts what follows the accepted tokens. ``metadata`` is that of the target's inputs."""
        return Drafts([])
