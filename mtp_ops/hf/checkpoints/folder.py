"""Finds the files of a model, in a local folder or a hub repository."""

import copy
import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig
from transformers.utils import cached_file

from mtp_ops.hf.families import Family, Multimodal, family_named
from mtp_ops.layers.quantization.registry import settings_of

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_FILE = "adapter_config.json"
WEIGHTS_SETTING = "transformers_weights"  # With this key, a config names its file of weights.
# Early releases of compressed-tensors wrote the second.
_QUANTIZATION_SETTINGS = ("quantization_config", "compression_config")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


class Folder:
    """``settings`` holds its config.json, and is empty if it has none."""

    def __init__(self, source: str | os.PathLike[str], hub_options: Mapping[str, Any]) -> None:
        source = os.path.expanduser(source)
        path = Path(source)
        # A mistyped folder would otherwise be reported as a bad hub name.
        if (path.is_absolute() or source.startswith(".")) and not path.is_dir():
            raise FileNotFoundError(f"{source} is not a folder")
        self.source, self.hub_options = source, hub_options
        self.settings = self.read_json(CONFIG_FILE) if self.has_file(CONFIG_FILE) else {}

    @functools.cached_property
    def quantization(self) -> Mapping[str, Any]:
        """This is the ``quantization_config``, wherever it lies. It is empty if there is none."""
        levels = self.settings, self.text_settings
        given = (level.get(key) for level in levels for key in _QUANTIZATION_SETTINGS)
        settings: object = next(filter(None, given), {})
        if not isinstance(settings, dict):
            raise ValueError(
                f"quantization_config in {self.source} must be a mapping, got {settings!r}"
            )
        return settings_of(settings, lambda f: self.read_json(f) if self.has_file(f) else {})

    @property
    def text_settings(self) -> Mapping[str, Any]:
        """These are the settings of the text model, which a multimodal config keeps apart."""
        text = self.settings.get("text_config")
        return text if isinstance(text, dict) else self.settings

    @functools.cached_property
    def family(self) -> Family:
        """Raises, with the cause, if the folder holds no model of a family that we know."""
        if not self.has_file(CONFIG_FILE):
            raise self.lacks(CONFIG_FILE)
        return family_named(self.settings.get("model_type"), self.settings)

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        """The text model's config, with no remote code, nor quantisation, which we handle."""
        given = self._inner_settings() if self.multimodal else self.settings
        return self.build_config(self.family.config_class, given)

    @property
    def multimodal(self) -> Multimodal | None:
        is_whole = self.family.is_multimodal(self.settings.get("model_type"))
        return self.family.multimodal if is_whole else None

    def model_config(self) -> PreTrainedConfig:
        """Returns a new config for the model to load, which never has encoders."""
        text, whole = copy.deepcopy(self.config), self.multimodal
        if whole is None or not whole.encoder_settings:
            return text
        given = self.settings | dict.fromkeys(whole.encoder_settings) | {"text_config": text}
        return self.build_config(CONFIG_MAPPING[whole.model_type], given)

    def build_config(self, config_class: Any, given: Mapping[str, Any]) -> PreTrainedConfig:
        dropped = ("auto_map", "model_type", *_QUANTIZATION_SETTINGS, WEIGHTS_SETTING)
        settings = {name: value for name, value in given.items() if name not in dropped}
        try:
            return config_class(**settings)
        except Exception as error:  # transformers has error classes of its own.
            raise ValueError(f"{CONFIG_FILE} in {self.source} is not valid: {error}") from error

    def _inner_settings(self) -> dict[str, Any]:
        """Releases give the dtype and the tie at either level of a multimodal config."""
        if not isinstance(text := self.settings.get("text_config"), dict):
            raise ValueError(
                f"text_config in the {CONFIG_FILE} of {self.source} must be a mapping, got {text!r}"
            )
        ignored = self.multimodal.ignored_settings if self.multimodal else ()
        text = {name: value for name, value in text.items() if name not in ignored}
        shared = ("dtype", "torch_dtype", "tie_word_embeddings")
        return text | {
            n: self.settings[n] for n in shared if self.settings.get(n) and not text.get(n)
        }

    def has_file(self, file: str) -> bool:
        return self.find(file) is not None

    def find(self, file: str) -> str | None:
        """Returns the file's local path, or None. A hub's file is downloaded if need be."""
        try:
            return cached_file(
                self.source, file, _raise_exceptions_for_missing_entries=False, **self.hub_options
            )
        except OSError as error:
            if not Path(self.source).is_dir():
                error.add_note(f"There is no folder {self.source}, so it was taken for a hub name.")
            raise

    def commit(self) -> str | None:
        """Returns a hub repository's commit, after which the hub's cache names a folder."""
        found = re.search(r"snapshots[/\\]([0-9a-f]{40})", self.find(CONFIG_FILE) or "")
        return found[1] if found else None

    def tokenizer(self) -> Any:
        """Returns None if the folder has no tokenizer."""
        if not any(map(self.has_file, _TOKENIZER_FILES)):
            return None
        try:
            return AutoTokenizer.from_pretrained(
                self.source, trust_remote_code=False, **self.hub_options
            )
        except ValueError as error:
            error.add_note(f"This came from reading the tokenizer in {self.source}.")
            raise

    def lacks(self, what: str) -> FileNotFoundError:
        """Returns the error for files that are not there."""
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
