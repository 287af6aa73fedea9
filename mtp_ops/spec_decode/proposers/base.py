"""The interface of a proposer, and what goes in and out of one."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mtp_ops.cache.state_cache import ModelCache, StateSpec
from mtp_ops.layers.attention_metadata import AttentionMetadata
from mtp_ops.ops.sampling.add_gumbel_noise import Noise
from mtp_ops.runtime.compiling import CompileWrapper
from mtp_ops.spec_decode.models import DraftParts, Target


class HiddenStates(NamedTuple):
    """The target's states ``[B, T, H]`` at each of its input tokens."""

    final: Tensor
    aux: tuple[Tensor, ...]  # The inputs of the proposer's `aux_layers`.


class Prefilled(NamedTuple):
    """What the target made of packed prompts ``[1, N]``."""

    hidden: HiddenStates
    tokens: Tensor
    # Where the next token is not known yet it is 0, and `propose` writes that entry again.
    next_tokens: Tensor
    # Number j has the entry j places before each token's, for each j below `lookahead_tokens`.
    earlier_entries: Sequence[Tensor]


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


class DraftWork(NamedTuple):
    """The passes that drafting takes, each as its number of tokens for one request."""

    layers: Sequence[int] = ()
    head: Sequence[int] = ()


class Proposer:
    """Drafts a chain or a tree. This base class drafts nothing, which is plain decoding."""

    # A cache entry depends on so many tokens after its own.
    lookahead_tokens = 0
    # If so, it leaves its cache alone at depth 0, and `read` gets those tokens before it drafts.
    rests = False

    def __init__(
        self,
        target: Target,
        modules: Sequence[DraftParts] = (),
        depth: int = 0,
        other_state: Sequence[StateSpec] = (),
    ) -> None:
        self.target, self.modules, self.depth = target, modules, depth
        specs = [layer.state_spec for module in modules for layer in module.layers]
        self.cache = ModelCache([*specs, *other_state], depth + 1, target.dtype, target.device)
        self.aux_layers = modules[0].aux_layers if modules else ()
        # Drafting writes at most so many entries, from that of the newest token on.
        self.lookahead_entries = depth

    def read_from(self, target_cache: ModelCache) -> None:
        """Gets the target's cache, which has been committed whenever ``propose`` is called."""

    def prefill(
        self, run: CompileWrapper, prefilled: Prefilled, metadata: AttentionMetadata
    ) -> None:
        """Fills the cache."""

    def read(self, run: CompileWrapper, tokens: Tensor, metadata: AttentionMetadata) -> None:
        """Fills the cache from packed tokens ``[1, N]`` alone."""
        raise NotImplementedError

    def propose(
        self, run: CompileWrapper, verified: Verified, metadata: AttentionMetadata, depth: int
    ) -> Drafts:
        """Drafts what follows the accepted tokens. ``metadata`` is that of the target's inputs.

        A chain's ``depth`` may change at every step. Unless it ``rests``, 0 still fills the cache.
        """
        return Drafts([])

    def work(self, depth: int) -> DraftWork:
        """Returns what so many drafts take beyond a step without any."""
        return DraftWork()
