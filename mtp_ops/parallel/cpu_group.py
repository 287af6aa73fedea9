"""Passes small messages between the ranks' hosts, to keep them in step or stop them all."""

import contextlib
import json
import reprlib
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from mtp_ops.runtime import torch_compat

# A step's message fits in one round of this size.
_FIRST_ROUND_BYTES = 128
_LENGTH_BYTES = 8
_FAILED = "failed"


class CpuGroup:
    """Passes messages between a group's ranks. Without a group, this process is the only rank.

    Messages have a gloo channel of their own, so ranks that are out of step find out, and do not
    read each other's tensors as text.
    """

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self.size = 1 if group is None else dist.get_world_size(group)
        self._broken_by: str | None = None
        self._has_equal_rows = False
        if group is not None and self.size > 1:
            self._timeout = torch_compat.group_timeout(group)
            with self._reaching("connecting"):
                self._channel = torch_compat.gloo_channel(group, "mtp_ops", self._timeout)

    def exchange(self, stage: str, value: Any) -> list[Any]:
        """Returns every rank's value, through JSON. ``stage`` says what all should be doing."""
        if self.size == 1:
            return [value]
        if self._broken_by:
            with self.sharing_errors():
                raise RuntimeError(
                    f"the ranks may be out of step since this rank failed with {self._broken_by}; "
                    f"start them again"
                )
        messages = self._gather(stage, value)
        for rank, (theirs, content) in enumerate(messages):
            if theirs == _FAILED:
                raise RuntimeError(f"rank {rank} failed with {content}")
        for rank, (theirs, _) in enumerate(messages):
            if theirs != stage:
                raise RuntimeError(
                    f"the ranks are out of step: this one is {stage}, but rank {rank} is {theirs}"
                )
        return [content for _, content in messages]

    def most(self, stage: str, *numbers: int) -> list[int]:
        """Returns the largest of each number over the ranks."""
        return [max(each) for each in zip(*self.exchange(stage, numbers), strict=True)]

    def most_rows(self, stage: str, rows: int) -> int:
        """Returns the largest number over the ranks. Within ``equal_rows`` it sends nothing."""
        return rows if self._has_equal_rows else self.most(stage, rows)[0]

    @contextlib.contextmanager
    def equal_rows(self) -> Iterator[None]:
        """Wraps work whose shapes the ranks have agreed on."""
        self._has_equal_rows = self.size > 1
        try:
            yield
        finally:
            self._has_equal_rows = False

    def agree(self, stage: str, settings: Mapping[str, Any]) -> None:
        """Raises ValueError on every rank unless all have the same settings."""
        first, *others = self.exchange(stage, dict(settings))
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                if json.dumps(first.get(name)) != json.dumps(other.get(name)):
                    raise ValueError(
                        f"{name} must be the same on every rank, but is "
                        f"{reprlib.repr(first.get(name))} on rank 0 and "
                        f"{reprlib.repr(other.get(name))} on rank {rank}"
                    )

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Wraps work with no collective. If it fails, the others raise at their next exchange."""
        try:
            yield
        except Exception as error:
            if self.size > 1:
                with contextlib.suppress(RuntimeError):  # The first error names the cause.
                    self._gather(_FAILED, _described(error))
            raise

    @contextlib.contextmanager
    def in_collectives(self) -> Iterator[None]:
        """After a failure here, a later collective could meet another rank's earlier one."""
        try:
            yield
        except BaseException as error:
            if self.size > 1:
                self._broken_by = _described(error)
            raise

    def wait(self, event: torch.cuda.Event) -> None:
        """NCCL's watchdog does not see the collectives in a CUDA graph, so this has a deadline."""
        if self.size == 1:
            return event.synchronize()
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not event.query():
            if time.monotonic() > deadline:
                raise RuntimeError(f"a step did not end within {self._timeout}; a rank may be dead")
            time.sleep(0)

    def _gather(self, stage: str, value: Any) -> list[Any]:
        # all_gather_object always takes two rounds, and over twice as long, in every step. On a
        # channel that torch has not registered, it also reports a dead rank as a ValueError.
        text = json.dumps([stage, value], default=repr).encode()
        message = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        with self._reaching(stage):
            received = self._round(message, _FIRST_ROUND_BYTES)
            ends = [_LENGTH_BYTES + int.from_bytes(r[:_LENGTH_BYTES], "little") for r in received]
            if max(ends) > _FIRST_ROUND_BYTES:
                received = self._round(message, max(ends))
        return [json.loads(r[_LENGTH_BYTES:end]) for r, end in zip(received, ends, strict=True)]

    def _round(self, message: bytes, size: int) -> list[bytes]:
        sent = torch.frombuffer(bytearray(message[:size].ljust(size)), dtype=torch.uint8)
        received = [torch.empty_like(sent) for _ in range(self.size)]
        self._channel.allgather([received], [sent]).wait()
        return [each.numpy().tobytes() for each in received]

    @contextlib.contextmanager
    def _reaching(self, stage: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"a rank has died, or did not answer within {self._timeout}, while this one was "
                f"{stage}"
            ) from error


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


ALONE = CpuGroup()
_OF_GROUP: weakref.WeakKeyDictionary[ProcessGroup, CpuGroup] = weakref.WeakKeyDictionary()


def cpu_group_of(group: ProcessGroup | None) -> CpuGroup:
    """The first call for a group connects, so all of its ranks must make it."""
    if group is None:
        return ALONE
    if group not in _OF_GROUP:
        _OF_GROUP[group] = CpuGroup(group)
    return _OF_GROUP[group]
