"""Holds replies to a JSON schema or a regular expression, with llguidance's matcher."""

import functools
import json
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from mtp_ops.engine.request import Grammar

_KEPT_TOKENIZERS = 2
# Forcing spells fixed text as the tokenizer would, which may need a stop id or a special token.
_PREAMBLE = '%llguidance {"no_forcing": true}\nstart: '
# A gap is a space or one indented line break, since small models never leave an unbounded one.
# These replace a schema's own options, which could have unsupported keywords ignored.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}", "lenient": False}
# Such sets of tokens are allowed whole. With more than its default, maxLength costs a third less.
_SLICES = [r"[ \n\r\t]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{n}}}' for n in (3, 6, 10, 16, 30, ""))]


class GrammarCompiler:
    """``vocabulary`` is the width of the logits, which need not be the tokenizer's."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        try:
            import llguidance
        except ImportError as error:
            raise ImportError(
                "json_schema and regex need llguidance: pip install 'mtp-ops[grammar]'"
            ) from error
        self._library, self._vocabulary = llguidance, vocabulary
        # llguidance's tokenizer has its stop ids built in, and making one reads the vocabulary.
        make = functools.partial(_matcher_tokenizer, llguidance, _spellings(tokenizer, vocabulary))
        self._tokenizer_for = functools.lru_cache(_KEPT_TOKENIZERS)(make)

    def compile(
        self, stop_ids: frozenset[int], *, json_schema: object = None, regex: object = None
    ) -> Callable[[], Grammar]:
        """Returns a function that makes a grammar for one reply."""
        if (json_schema is None) == (regex is None):
            raise ValueError("give exactly one of json_schema and regex")
        stops = frozenset(token for token in stop_ids if 0 <= token < self._vocabulary)
        name = "json_schema" if regex is None else "regex"
        if not stops:
            raise ValueError(
                f"{name} needs a stop id in the vocabulary to end the reply, got {sorted(stop_ids)}"
            )
        rule = _schema_rule(json_schema) if regex is None else self._regex_rule(regex)
        limits = self._library.LLParserLimits(verbose_errors=False)
        tokenizer = self._tokenizer_for(stops)
        start = self._library.LLMatcher(tokenizer, _PREAMBLE + rule, log_level=0, limits=limits)
        start.compute_bitmask()  # A pattern that matches nothing fails only here.
        if start.is_error():
            raise ValueError(f"{name} cannot be used: {_cause(start)}")
        return functools.partial(_Matcher, start, stops, self._vocabulary)

    def _regex_rule(self, regex: object) -> str:
        if not isinstance(regex, str):
            raise TypeError(f"regex must be a string, got {regex!r}")
        # llguidance would drop the backslash, and take a verbose pattern's line breaks as text.
        if re.search(r"(?<!\\)(\\\\)*(\\\Z|\(\?[a-zA-Z]*x)", regex):
            raise ValueError(f"regex cannot end in a backslash or have the flag x, got {regex!r}")
        # As under re.ASCII, since whoever writes \d does not expect the digits of every script.
        return f"/{self._library.regex_to_lark(regex or '()', 'dws')}/"


class _Matcher:
    def __init__(self, start: Any, stop_ids: frozenset[int], vocabulary: int) -> None:
        self._start, self._stop_ids, self._vocabulary = start, stop_ids, vocabulary
        # It is None while the matcher moves, so that an interrupt cannot leave a wrong one.
        self._state: tuple[list[int], Any] | None = None

    def accepts(self, reply: list[int]) -> bool:
        ends = bool(reply) and reply[-1] in self._stop_ids
        matcher = self._after(reply[:-1] if ends else reply)
        return matcher is not None and (not ends or matcher.is_accepting())

    def fill_masks(
        self, reply: list[int], tokens: list[int], parents: list[int], masks: Any
    ) -> None:
        """Writes nothing for a reply that has ended or is not accepted."""
        shape = len(parents), (self._vocabulary + 31) // 32
        if masks.shape != shape or masks.dtype != "int32" or not masks.flags.carray:
            raise ValueError(f"masks must be a writable, contiguous int32 array of shape {shape}")
        if not parents or (matcher := self._after(reply)) is None:
            return
        children: list[list[int]] = [[] for _ in parents]
        for node, parent in enumerate(parents):
            if 0 <= parent < node and self._is_text(tokens[node]):
                children[parent].append(node)
        state, self._state = self._state, None
        _fill(matcher, 0, tokens, children, masks.ctypes.data, 4 * shape[1])
        _check(matcher)
        self._state = state

    def _is_text(self, token: int) -> bool:
        return 0 <= token < self._vocabulary and token not in self._stop_ids

    def _after(self, text: list[int]) -> Any:
        """Returns the matcher when it has had these tokens, or None if one is forbidden."""
        state, self._state = self._state, None
        if state is None or text[: len(state[0])] != state[0]:
            state = [], self._start.deep_copy()
        known, matcher = state
        if (new := text[len(known) :]) and all(map(self._is_text, new)):
            known += new[: matcher.try_consume_tokens(new)]
            if len(known) < len(text):
                matcher.compute_bitmask()  # Until then, a limit that was hit looks like a refusal.
        _check(matcher)
        self._state = state
        return matcher if len(known) == len(text) else None


def _fill(
    matcher: Any, node: int, tokens: list[int], children: list[list[int]], address: int, size: int
) -> None:
    """A node's mask comes after each of its children's, which costs a chain nothing.

    llguidance keeps its last mask through a rollback, and could reuse it on another branch.
    """
    row, is_leaf = address + node * size, True
    for child in children[node]:
        if matcher.try_consume_tokens([tokens[child]]):
            _fill(matcher, child, tokens, children, address, size)
            matcher.rollback(1)
            matcher.unsafe_compute_mask_ptr(row, size)
            is_leaf = False
    if is_leaf:
        matcher.unsafe_compute_mask_ptr(row, size)


def _check(matcher: Any) -> None:
    """A failed matcher raises nothing and allows the stop ids, which would look like success."""
    if matcher.is_error():
        raise RuntimeError(f"llguidance could not follow the reply: {_cause(matcher)}")


def _cause(matcher: Any) -> str:
    """Leaves out places in our wrapping of the grammar, and advice on options that we fix."""
    cause = re.sub(r"(?s)^at \S+ |(\n +1 \| |\n<non-verb|\. Enable ').*", "", matcher.get_error())
    return cause.replace("NoExtensionBias", "no tokens can continue the text to a match")


def as_schema(given: Any) -> Any:
    """Turns a pydantic class into its schema, and leaves anything else as it is."""
    if not (isinstance(given, type) and hasattr(given, "model_json_schema")):
        return given
    schema = given.model_json_schema()
    # pydantic would drop other keys, and a small model goes on inventing them.
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def _schema_rule(schema: Any) -> str:
    schema = as_schema(schema)
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
        if isinstance(schema, dict):
            return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from error
    raise TypeError(f"json_schema must be a dict, its JSON or a pydantic class, got {schema!r}")


def _spellings(tokenizer: Any, vocabulary: int) -> list[bytes]:
    """Returns the bytes that each id adds to a text. Control tokens and padding have none."""
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    steps = decoder.__getstate__().decode() if decoder else ""
    if not any(f'"{step}"' in steps for step in ("ByteLevel", "ByteFallback", "Metaspace")):
        raise ValueError(
            "json_schema and regex need a byte-level or SentencePiece tokenizer from the "
            f"tokenizers library, got {type(tokenizer).__name__} with the decoder {decoder}"
        )
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    byte_level, fallback = '"ByteLevel"' in steps, '"ByteFallback"' in steps
    # Added tags such as <think> are control tokens too, though not marked as special.
    added = tokenizer.added_tokens_decoder.items()
    special = {i for i, token in added if token.special or re.fullmatch("<.*>", token.content)}
    special.update(tokenizer.all_special_ids)

    def spelling(token: int) -> bytes:
        name = tokenizer.backend_tokenizer.id_to_token(token) or ""
        if fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", name):
            return bytes.fromhex(name[3:5])
        if token in special:
            return b""
        if byte_level and byte_of.keys() >= set(name):
            return bytes(map(byte_of.__getitem__, name))
        return (name if byte_level else name.replace("▁", " ")).encode()

    return [spelling(token) for token in range(vocabulary)]


def _matcher_tokenizer(library: Any, spellings: list[bytes], stop_ids: frozenset[int]) -> Any:
    """llguidance's own reader takes neither a narrower head nor a text token as a stop id."""
    # A first byte of 0xFF, which UTF-8 never has, is how llguidance marks what is not text.
    tokens = [s if s and i not in stop_ids else b"\xff%d" % i for i, s in enumerate(spellings)]
    source = SimpleNamespace(tokens=tokens, eos_token_id=min(stop_ids), bos_token_id=None)
    wrapper = library.TokenizerWrapper(source)  # Without forcing, it is never asked to encode.
    return library.LLTokenizer(wrapper, eos_token=sorted(stop_ids), slices=_SLICES)
