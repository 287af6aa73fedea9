"""Keeps an unfinished run in its output folder, so that it can go on after any interruption."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

_FOLDER, _RUN_FILE, _STATE_FILE = "unfinished", "run.json", "state.pt"


class Workspace:
    """Each file is written whole or not at all. Making this checks the folder, and changes none."""

    def __init__(self, output: Path, resume: bool) -> None:
        self.output, self.folder = output, output / _FOLDER
        try:
            if self.exists and not resume:
                raise ValueError(
                    f"{output} is in use by an unfinished run; pass --resume to go on with it, or "
                    f"choose another --output"
                )
            if not self.exists and output.exists() and (output.is_file() or any(output.iterdir())):
                raise ValueError(f"{output} is in use; remove it or choose another --output")
            nearest = next(folder for folder in (output, *output.parents) if folder.exists())
            tempfile.TemporaryDirectory(dir=nearest).cleanup()
        except OSError as error:
            raise ValueError(f"cannot write to --output {output}: {error}") from None

    def start(self, for_replies: dict[str, Any], for_training: dict[str, Any]) -> None:
        """Takes all on which each part depends. Work that is kept must have had the same."""
        earlier = self.read_json(_RUN_FILE)
        state = self.folder / _STATE_FILE
        for options, is_kept, remedy in (
            (for_replies, earlier, "choose another --output"),
            (for_training, state.exists(), f"delete {state} to train anew on the same replies"),
        ):
            for name, value in options.items():
                if is_kept and earlier.get(name) != value:
                    raise ValueError(
                        f"the run in {self.output} began with {name} {earlier.get(name)!r}, not "
                        f"{value!r}; repeat its options, or {remedy}"
                    )
        self.write_json(_RUN_FILE, for_replies | for_training)

    @property
    def exists(self) -> bool:
        return (self.folder / _RUN_FILE).is_file()

    def read_json(self, name: str) -> Any:
        """Returns None if there is no such file."""
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_json(self, name: str, value: Any) -> None:
        with self._replacing(name) as file:
            file.write(json.dumps(value).encode())

    def load_state(self) -> dict[str, Any] | None:
        path = self.folder / _STATE_FILE
        return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None

    def save_state(self, state: dict[str, Any]) -> None:
        with self._replacing(_STATE_FILE) as file:
            torch.save(state, file)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[BinaryIO]:
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{name}.partial"
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut could leave the new name empty.
        partial.replace(self.folder / name)
