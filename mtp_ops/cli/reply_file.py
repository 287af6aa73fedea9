"""The output of ``mtp-ops generate``: JSON Lines that grow by a reply as each one ends."""

import codecs
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_LINE_START = b'{"line": '


class ReplyFile:
    """``inputs`` has each prompt's record by its line. A resumed file must have those it names.

    Nothing is written before the first reply, so a failed start leaves no file.
    """

    def __init__(
        self, path: Path, inputs: Mapping[int, Any], settings: Mapping[str, Any], resume: bool
    ) -> None:
        self._path, self._inputs, self._settings = path, inputs, dict(settings)
        self._replies: dict[int, bytes] = {}  # by the prompt's line
        self._size = 0  # of the file, as this has read or left it
        if not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written, since there is no folder {path.parent}")
        if path.exists():
            if not resume:
                raise ValueError(f"{path} exists; pass --resume to complete it, or name a new file")
            self._read()
            self.put_in_order()  # This drops what an interrupted write has left of a line.

    def __contains__(self, line: int) -> bool:
        return line in self._replies

    def add(self, line: int, **reply: Any) -> None:
        record = {"line": line, **reply, "input": self._inputs[line], "settings": self._settings}
        # JSON may hold half of a surrogate pair, which UTF-8 cannot. It stays an escape.
        data = f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")
        self._check_unchanged()
        with self._path.open("ab") as file:
            self._size += file.write(data)
        self._replies[line] = data

    def put_in_order(self) -> None:
        """The file is replaced in one step, so an interruption loses nothing."""
        target = self._path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            with (ordered := Path(folder, target.name)).open("wb") as file:
                file.writelines(self._replies[line] for line in sorted(self._replies))
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(target, ordered)
            self._check_unchanged()
            self._size = ordered.replace(target).stat().st_size

    def _check_unchanged(self) -> None:
        if (self._path.stat().st_size if self._path.exists() else 0) != self._size:
            raise ValueError(f"{self._path} has changed meanwhile; is another run writing it?")

    def _read(self) -> None:
        content = self._path.read_bytes()
        lines, self._size = content.removeprefix(codecs.BOM_UTF8).split(b"\n"), len(content)
        if _is_torn(lines[-1]):
            lines.pop()
        for number, data in enumerate(lines, 1):
            if data.strip():
                line = self._checked_line(data, f"line {number} of {self._path}")
                self._replies[line] = data.strip() + b"\n"

    def _checked_line(self, data: bytes, where: str) -> int:
        """Returns the line of the prompt that this is the reply to."""
        try:
            record = json.loads(data)
            line, prompt, settings = int(record["line"]), record["input"], dict(record["settings"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{where} is no reply of this command, so it cannot resume") from None
        if line in self._replies:
            raise ValueError(f"{where} is a second reply to line {line}; remove one of them")
        if line not in self._inputs or prompt != self._inputs[line]:
            raise ValueError(f"{where} replies to another prompt than line {line} now has")
        for name, value in self._settings.items():
            saved = settings.get(name)
            if saved != value and not (name == "model" and _is_same_folder(saved, value)):
                raise ValueError(f"{where} has {name}={saved!r}, and not {value!r}")
        return line


def _is_same_folder(first: Any, second: Any) -> bool:
    try:
        return os.path.samefile(os.path.expanduser(first), os.path.expanduser(second))
    except (OSError, TypeError):  # A hub's name is no path, and an edited file may hold anything.
        return False


def _is_torn(data: bytes) -> bool:
    """Whether it is only the start of one of our lines."""
    try:
        json.loads(data)
    except ValueError:
        return _LINE_START.startswith(data[: len(_LINE_START)])
    return False
