"""Cuts a reply before its first stop string, as OpenAI's API does."""

from collections.abc import Callable, Sequence
from typing import Any


def _before_stop(text: str, strings: Sequence[str]) -> str:
    """The string that ends first counts, so the result does not depend on where tokens end."""
    found = [(start + len(each), start) for each in strings if (start := text.find(each)) >= 0]
    return text[: min(found)[1]] if found else text


class StopFilter:
    """Stands in for a ``Detokenizer``'s queue, and holds back what may begin a stop string.

    Only plain strings are the reply's text. Reasoning, tool calls and the end pass through.
    """

    def __init__(self, strings: Sequence[str], put: Callable[[Any], object]) -> None:
        self._strings, self._put = strings, put
        self._held, self.has_stopped = "", False

    def put_nowait(self, item: Any) -> None:
        if item is None:
            self._release(len(self._held))
            self._put(None)
        elif self.has_stopped:
            return
        elif type(item) is not str:
            self._put(item)
        else:
            text = self._held + item
            self._held = _before_stop(text, self._strings)
            self.has_stopped = self._held != text
            self._release(len(self._held) if self.has_stopped else self._safe_length())

    def _safe_length(self) -> int:
        text = self._held
        starts = (start for start in range(len(text)) if self._may_stop(text[start:]))
        return next(starts, len(text))

    def _may_stop(self, ending: str) -> bool:
        return any(each.startswith(ending) for each in self._strings)

    def _release(self, length: int) -> None:
        if length:
            self._put(self._held[:length])
            self._held = self._held[length:]
