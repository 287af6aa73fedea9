"""The files of a model, in a local folder or a hub repository."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_FILE = "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


class Folder:
    """``settings`` holds its config.json, and is empty if it has none."""

    def __init__(self, source: str, hub_options: Mapping[str, Any]) -> None:
        path = Path(source)
        # A mistyped folder would otherwise be reported as a bad hub name.
        if (path.is_absolute() or source.startswith(".")) and not path.is_dir():
            raise FileNotFoundError(f"{source} is not a folder")
        self.source, self.hub_options = source, hub_options
        self.settings = self.read_json(CONFIG_FILE) if self.has_file(CONFIG_FILE) else {}

    def has_file(self, file: str) -> bool:
        return self.find(file) is not None

    def find(self, file: str) -> str | None:
        """The file's local path. A hub's file is downloaded if need be."""
        try:
            return cached_file(
                self.source, file, _raise_exceptions_for_missing_entries=False, **self.hub_options
            )
        except OSError as error:
            if not Path(self.source).is_dir():
                error.add_note(f"There is no folder {self.source}, so it was taken for a hub name.")
            raise

    def commit(self) -> str | None:
        """Of a hub repository. The hub's cache names a folder after it."""
        found = re.search(r"snapshots[/\\]([0-9a-f]{40})", self.find(CONFIG_FILE) or "")
        return found[1] if found else None

    def tokenizer(self) -> Any:
        """None if the folder has none."""
        if not any(map(self.has_file, _TOKENIZER_FILES)):
            return None
        return AutoTokenizer.from_pretrained(
            self.source, trust_remote_code=False, **self.hub_options
        )

    def lacks(self, what: str) -> FileNotFoundError:
        """The error for files that are not there."""
        if Path(self.source).is_dir():
            return FileNotFoundError(f"{self.source} has no {what}")
        return FileNotFoundError(
            f"There is no folder {self.source}, and on the hub it has no {what}"
        )

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(Path(str(self.find(file))).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} in {self.source} is not a JSON object: {error}") from error
