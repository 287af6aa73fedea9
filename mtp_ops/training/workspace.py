"""Keeps an unfinished run in its output folder, so that it can go on after any interruption."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_FOLDER, _RUN_FILE, _STATE_FILE = "unfinished", "run.json", "state.pt"


class Workspace:
    """Each file is written whole or not at all. Making this checks the folder, and changes none."""

    def __init__(self, output: Path, resume: bool) -> None:
        self.output, self.folder = output, output / _FOLDER
        try:
            self._resumes = (self.folder / _RUN_FILE).is_file()
            if self._resumes and not resume:
                raise ValueError(
                    f"{output} is in use by an unfinished run; pass --resume to go on with it, or "
                    f"choose another --output"
                )
            if (
                not self._resumes
                and output.exists()
                and (output.is_file() or any(output.iterdir()))
            ):
                raise ValueError(f"{output} is in use; remove it or choose another --output")
            nearest = next(folder for folder in (output, *output.parents) if folder.exists())
            tempfile.TemporaryDirectory(dir=nearest).cleanup()
        except OSError as error:
            raise ValueError(f"cannot write to --output {output}: {error}") from None

    def start(self, run: dict[str, Any]) -> None:
        """``run`` has all on which the result depends. An unfinished run must have had the same."""
        if not self._resumes:
            return self.write_json(_RUN_FILE, run)
        earlier = self.read_json(_RUN_FILE)
        for name, value in run.items():
            if earlier.get(name) != value:
                raise ValueError(
                    f"the run in {self.output} began with {name} {earlier.get(name)!r}, not "
                    f"{value!r}; repeat its options, or choose another --output"
                )

    def read_json(self, name: str) -> Any:
        """Returns None if there is no such file."""
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_json(self, name: str, value: Any) -> None:
        with self._replacing(name) as path:
            path.write_text(json.dumps(value))

    def load_state(self) -> dict[str, Any] | None:
        path = self.folder / _STATE_FILE
        return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None

    def save_state(self, state: dict[str, Any]) -> None:
        with self._replacing(_STATE_FILE) as path, path.open("wb") as file:
            torch.save(state, file)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{name}.partial"
        yield partial
        partial.replace(self.folder / name)
