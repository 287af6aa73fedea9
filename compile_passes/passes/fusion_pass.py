"""Defines the pass that Inductor runs on each graph, before its own post-grad patterns."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from torch.fx import Graph

import mtp_ops.ops
from compile_passes import torch_compat as compat
from compile_passes.options import Options
from compile_passes.passes import REWRITES, collectives, linear, screening
from compile_passes.patterns.nodes import fold_fixed_sizes
from compile_passes.piecewise import hazards


@functools.cache
def _source_hash() -> bytes:
    """Covers both packages whole, so that no rewrite or op can lie outside the key."""
    folders = [Path(file).parents[1] for file in (__file__, mtp_ops.ops.__file__)]
    paths = [str(path) for folder in folders for path in sorted(folder.rglob("*.py"))]
    return compat.get_hash_for_files(tuple(paths))


class FusionPass(compat.CustomGraphPass):
    def __init__(self, options: Options) -> None:
        self._fusions, self._screen = options.fusions, options.screen
        self._settled_weights, self._any_batch = options.settled_weights, options.any_batch
        # Inductor puts its own options in the key.
        self._settings = repr(dataclasses.replace(options, inductor={}))
        self._users_passes = compat.users_pre_passes(options.inductor)
        self._pads_matmuls = compat.setting(options.inductor, compat.PADDING_OPTION)

    def inductor_options(self) -> dict[str, Any]:
        """The rewrites do not recognise a padded matmul, so padding waits until they have run."""
        return {compat.PRE_PASS_OPTION: self, compat.PADDING_OPTION: False}

    def __call__(self, graph: Graph) -> None:
        for users_pass in self._users_passes:
            users_pass(graph)
        if self._any_batch:
            linear.allow_any_batch(graph)
        for name in self._fusions:
            REWRITES[name](graph)
        linear.settle(graph, self._settled_weights)
        if self._screen:
            screening.apply(graph, self._screen)
        collectives.replace_gloo_gathers(graph)
        fold_fixed_sizes(graph)
        if self._pads_matmuls:
            compat.pad_matmuls(graph)
        screening.note_weights(graph)
        hazards.note_capture_facts(graph)

    def uuid(self) -> Any:
        """Returns the cache key, or None to bypass the caches if a user's pass has no identity."""
        identities = [
            users_pass.uuid() if isinstance(users_pass, compat.CustomGraphPass) else None
            for users_pass in self._users_passes
        ]
        # Ranks may have the same graph, which names a group but not its backend or their rank.
        groups = repr(compat.process_groups())
        key = (_source_hash(), self._settings, self._pads_matmuls, groups, *identities)
        return key if all(identities) else None
