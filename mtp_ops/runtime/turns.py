"""Lets threads take turns at work whose results they share."""

import threading
from collections.abc import Callable

# Ctrl-C can keep a thread from waking the others, so they also wake by themselves.
_WAKE_SECONDS = 0.2


class Turns:
    """Unlike with a lock, a thread stops waiting once another's work has served it too."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._turn_ended = threading.Condition(self._mutex)
        self._worker: int | None = None

    def run(self, work: Callable[[], None], unless: Callable[[], bool] = lambda: False) -> None:
        thread = threading.get_ident()
        if self._worker == thread:
            raise RuntimeError("a decoder cannot be used from inside one of its own steps")
        try:
            with self._mutex:
                while self._worker is not None and not unless():
                    self._turn_ended.wait(_WAKE_SECONDS)
                if unless():
                    return
                self._worker = thread
            work()
        finally:
            if self._worker == thread:
                self._worker = None
                with self._mutex:
                    self._turn_ended.notify_all()
