"""Grammars allow exactly the tokens that can lead to a match, at each node of a tree of drafts."""

import functools
import itertools
import json
import random
import re
import sys

import jsonschema
import llguidance
import numpy as np
import pytest
from tiny_tokenizers import tokenizer_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mtp_ops.hf.requests.grammar import GrammarCompiler

pytestmark = pytest.mark.compat

PIECES = ["a", "b", "c", "ab", "ba", "bb", "abc", "cc", "<s>", "</s>", "<end>", "<tag>"]
A, B, C, AB, BA, BB, ABC, CC, BOS, EOS, END, TAG = range(len(PIECES))
REGEX = "(a|bb){1,3}(cc?)?|<s>|<tag>|</s>"
STOPS = frozenset({END})
UNWRITTEN = 0x55555555


def wrapped(model, decoder):
    tokenizer = Tokenizer(model)
    tokenizer.decoder = decoder
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    fast.add_tokens(["<end>"], special_tokens=True)
    fast.add_tokens(["<tag>"])
    return fast


def bpe(pieces, **options):
    return models.BPE({piece: place for place, piece in enumerate(pieces)}, [], **options)


@functools.cache
def letters(width=32):
    return GrammarCompiler(wrapped(bpe(PIECES), decoders.ByteLevel()), width)


@functools.cache
def full_tokenizer(kind):
    """Both can spell any text, and have tokens that span parts of JSON."""
    pieces = ['{"', '":', '",', '"}', '"]', "],", "]}", "true", "null", '[[["x', '{"k":"x']
    if kind == "bytes":
        pieces += [*sorted(pre_tokenizers.ByteLevel.alphabet()), 'Ġ"', "Ã©", "æĹ"]
        tokenizer = wrapped(bpe(pieces), decoders.ByteLevel())
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    else:
        pieces += [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", '▁"', "▁a", "é", "a", '"']
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        tokenizer = wrapped(bpe(pieces, byte_fallback=True), decoders.Sequence(list(steps)))
    tokenizer.add_tokens(["é 日"])
    return tokenizer


def factory_for(tokenizer, **constraint):
    stop = tokenizer.convert_tokens_to_ids("<s>")
    return GrammarCompiler(tokenizer, len(tokenizer)).compile(frozenset({stop}), **constraint), stop


def allowed(grammar, reply, tokens=(0,), parents=(-1,), width=32):
    """Returns a set of ids for each node, or None if its row was left alone."""
    masks = np.full((len(parents), (width + 31) // 32), UNWRITTEN, np.int32)
    grammar.fill_masks(list(reply), list(tokens), list(parents), masks)
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    return [
        None if (row == UNWRITTEN).all() else set(np.flatnonzero(ones).tolist())
        for row, ones in zip(masks, bits, strict=True)
    ]


@functools.cache
def matches():
    texts = ("".join(t) for length in range(9) for t in itertools.product("abc", repeat=length))
    return [text for text in texts if re.fullmatch(REGEX, text)]


def oracle(reply, stops=STOPS, width=32):
    """Returns the ids that may follow, or None after a forbidden id or a stop id."""
    texts = set(range(min(width, BOS))) - stops
    text = "".join(PIECES[token] if token in texts else "?" for token in reply)
    following = {t for t in texts if any(m.startswith(text + PIECES[t]) for m in matches())}
    return following | (stops if text in matches() else set()) or None


def walk(grammar, stop, width, rng):
    reply = []
    while stop not in reply:
        reply.append(rng.choice(sorted(allowed(grammar, reply, width=width)[0])))
        assert grammar.accepts(reply)
        assert len(reply) < 3000
    return reply


@pytest.mark.parametrize(
    ("stops", "width"),
    [({END}, 12), ({END, EOS}, 32), ({AB, END}, 70), ({40}, 64), ({BA}, 6)],
    ids=["not the eos", "several", "text as a stop", "padding as a stop", "narrow head"],
)
def test_masks_and_acceptance_agree_with_brute_force(stops, width):
    grammar = letters(width).compile(frozenset(stops), regex=REGEX)()
    replies, ended = [[]], 0
    for reply in replies:
        expected = oracle(reply, stops, width)
        assert allowed(grammar, reply, width=width) == [expected]
        assert {t for t in range(-2, width + 2) if grammar.accepts([*reply, t])} == expected
        replies += [[*reply, token] for token in expected - stops]
        for stop in expected & stops:
            assert not any(grammar.accepts([*reply, stop, token]) for token in (A, C, stop))
            ended += 1
    assert ended > 40


def test_any_tree_after_any_reply_agrees_with_brute_force():
    rng, grammar, deep = random.Random(0), letters().compile(STOPS, regex=REGEX)(), 0
    ids = [A, B, C, BB] * 6 + [*range(len(PIECES)), -1, -33, 31, 32, 2**40]
    for _ in range(500):
        reply, tokens = rng.choices(ids, k=rng.randrange(3)), rng.choices(ids, k=10)
        parents = [-1] + [rng.randrange(-1, node + 2) for node in range(1, 10)]
        paths = {0: reply}
        for node, parent in enumerate(parents):
            if node and parent in paths:
                paths[node] = [*paths[parent], tokens[node]]
        expected = [oracle(paths[node]) if node in paths else None for node in range(10)]
        assert allowed(grammar, reply, tokens, parents) == expected
        deep += sum(expected[node] is not None and parents[node] > 0 for node in range(10))
    assert deep > 50


def test_a_branch_does_not_get_the_mask_of_one_that_was_rolled_back():
    """Both branches end inside a string, but only in the first may ``"]`` close it."""
    tokenizer = full_tokenizer("bytes")
    make, _ = factory_for(tokenizer, json_schema={"type": "array"})
    pieces = ["[", '[[["x', '{"k":"x', '"]']
    start, in_list, in_object, close = tokenizer.convert_tokens_to_ids(pieces)
    grammar, width = make(), len(tokenizer)
    rows = allowed(grammar, [start], [start, in_list, in_object], [-1, 0, 0], width)
    assert close in rows[1] - rows[2]
    assert allowed(grammar, [start, in_list], width=width) == [rows[1]]


def test_replies_from_one_factory_are_independent():
    make = letters().compile(STOPS, regex=REGEX)
    first, second = make(), make()
    assert first.accepts([A, C])
    assert allowed(second, [B]) == [oracle([B])]
    assert allowed(first, [A, C]) == [oracle([A, C])]


def test_a_reply_that_goes_on_is_not_read_again(monkeypatch):
    consumed, real = [], llguidance.LLMatcher

    class Spy:
        def __init__(self, matcher):
            self.matcher = matcher

        def __getattr__(self, name):
            return getattr(self.matcher, name)

        def deep_copy(self):
            return Spy(self.matcher.deep_copy())

        def try_consume_tokens(self, tokens):
            consumed.extend(tokens)
            return self.matcher.try_consume_tokens(tokens)

    monkeypatch.setattr(llguidance, "LLMatcher", lambda *args, **kwargs: Spy(real(*args, **kwargs)))
    grammar, reply = letters().compile(STOPS, regex=REGEX)(), []
    for token in (A, BB, C):
        reply.append(token)
        assert grammar.accepts(reply)
        allowed(grammar, reply)
    assert consumed == reply


def test_an_interrupt_after_any_call_leaves_the_grammar_right():
    make = letters().compile(STOPS, regex=REGEX)
    for point in itertools.count():
        grammar, events = make(), itertools.count()
        assert grammar.accepts([A])

        def interrupt(frame, event, _, point=point, events=events):
            if frame.f_globals["__name__"] == GrammarCompiler.__module__ and next(events) == point:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            allowed(grammar, [A, B], [B, B, A, C], [-1, 0, 1, 1])
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert allowed(grammar, [A, B]) == [oracle([A, B])]
    assert point > 20


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "ip": {"type": "string", "format": "ipv4"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"oneOf": [{"enum": ["é 日", "</s>", None]}, {"type": "boolean"}]}},
}


@pytest.mark.parametrize("kind", ["bytes", "fallback"])
def test_random_walks_give_valid_json(kind):
    tokenizer, rng = full_tokenizer(kind), random.Random(0)
    make, stop = factory_for(tokenizer, json_schema=SCHEMA)
    validator = jsonschema.Draft202012Validator(SCHEMA, format_checker=jsonschema.FormatChecker())
    for _ in range(25):
        reply = walk(make(), stop, len(tokenizer), rng)
        validator.validate(json.loads(tokenizer.decode(reply, skip_special_tokens=True)))


@pytest.mark.parametrize(
    ("source", "kind", "regex"),
    [
        (tokenizer_of, "bytes", "the( [a-zé]{1,4}){2} 日本"),
        (tokenizer_of, "spaces", "the( [a-zé]{1,4}){2} 日本"),
        (full_tokenizer, "bytes", r"\d\w\s/\n<tag>(é 日| a|[^a]){3}\\"),
        (full_tokenizer, "fallback", r"\d\w\s/\n<tag>(é 日| a|[^a]){3}\\"),
        (full_tokenizer, "bytes", ""),
    ],
)
def test_random_walks_match_the_regex(source, kind, regex):
    tokenizer, rng = source(kind), random.Random(0)
    make, stop = factory_for(tokenizer, regex=regex)
    for _ in range(25):
        reply = walk(make(), stop, len(tokenizer), rng)
        assert re.fullmatch(regex, tokenizer.decode(reply, skip_special_tokens=True), re.ASCII)


class Model:
    @classmethod
    def model_json_schema(cls):
        return {"type": "object"}


@pytest.mark.parametrize("schema", [True, {}, {"type": "object"}, '{"type": "object"}', Model])
def test_json_may_be_spaced_or_indented_but_not_without_end(schema):
    tokenizer, value = full_tokenizer("bytes"), {"a": 1, "b": [2, {}]}
    make, stop = factory_for(tokenizer, json_schema=schema)
    for style in ({}, {"separators": (",", ":")}, {"indent": 4}):
        assert make().accepts([*tokenizer.encode(json.dumps(value, **style)), stop])
    for text in (" ", "{  ", "{\n\n", "{\n" + " " * 21, "{} "):
        assert not make().accepts(tokenizer.encode(text))


@pytest.mark.parametrize(
    ("name", "value", "error", "cause"),
    [
        ("json_schema", "{", ValueError, "not JSON"),
        ("json_schema", {"const": {1}}, ValueError, "not JSON.*set"),
        ("json_schema", {"minimum": float("nan")}, ValueError, "not JSON"),
        ("json_schema", '{"minimum": NaN}', ValueError, "not JSON"),
        ("json_schema", "[]", TypeError, r"got \[\]"),
        ("json_schema", int, TypeError, "int"),
        ("json_schema", False, ValueError, "Unsatisfiable"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, ValueError, "Unsatisf"),
        ("json_schema", {"type": "text"}, ValueError, "type: text$"),
        ("json_schema", {"uniqueItems": True}, ValueError, "uniqueItems"),
        ("json_schema", {"not": {}, "x-guidance": {"lenient": True}}, ValueError, '"not"'),
        ("json_schema", {"items": {"if": {}, "then": False}}, ValueError, '"if"'),
        ("json_schema", {"oneOf": [{"minimum": 1}, {"minimum": 2}]}, ValueError, "oneOf.*orted$"),
        ("json_schema", {"type": "string", "format": "colour"}, ValueError, "colour"),
        ("json_schema", {"$ref": "other.json"}, ValueError, "does not fetch"),
        ("regex", b"a", TypeError, "b'a'"),
        ("regex", "(a", ValueError, "unclosed group$"),
        ("regex", "(?=a)a", ValueError, "look-around"),
        ("regex", "a\\", ValueError, "backslash"),
        ("regex", "(?ix)a\nb", ValueError, "flag x"),
        ("regex", r"a[^\s\S]", ValueError, "no tokens can continue"),
    ],
)
def test_a_bad_constraint_is_named_with_its_cause(name, value, error, cause):
    with pytest.raises(error, match=f"(?s)^{name} .*{cause}"):
        letters().compile(STOPS, **{name: value})


@pytest.mark.parametrize("constraints", [{}, {"regex": "a", "json_schema": {}}])
def test_exactly_one_constraint_is_needed(constraints):
    with pytest.raises(ValueError, match="exactly one"):
        letters().compile(STOPS, **constraints)


@pytest.mark.parametrize("stops", [(), (32,)])
def test_a_stop_id_is_needed(stops):
    with pytest.raises(ValueError, match="regex needs a stop id"):
        letters().compile(frozenset(stops), regex="a")


def test_a_failure_within_a_reply_raises_and_does_not_allow_a_stop():
    grammar = letters().compile(STOPS, regex="az|b")()
    with pytest.raises(RuntimeError, match="no tokens can continue"):
        allowed(grammar, [A])
    assert allowed(grammar, [B]) == [STOPS]


def test_a_limit_is_not_taken_for_a_refusal(monkeypatch):
    limits = functools.partial(llguidance.LLParserLimits, max_lexer_states=50)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    grammar = letters().compile(STOPS, regex="(abc){1,200}")()
    with pytest.raises(RuntimeError, match="too many states"):
        grammar.accepts([ABC] * 100)


@pytest.mark.parametrize(
    "masks",
    [np.zeros((1, 1), np.int32), np.zeros((2, 1), np.int16), np.zeros((2, 2), np.int32)[:, :1]],
)
def test_masks_that_a_pointer_cannot_fill_are_refused(masks):
    with pytest.raises(ValueError, match="masks must be"):
        letters().compile(STOPS, regex=REGEX)().fill_masks([A], [A, A], [-1, 0], masks)


def test_a_tokenizer_whose_text_is_not_its_tokens_joined_is_refused():
    with pytest.raises(ValueError, match="WordPiece"):
        GrammarCompiler(wrapped(bpe(PIECES), decoders.WordPiece()), 32)


def test_the_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r"mtp-ops\[grammar\]"):
        GrammarCompiler(tokenizer_of("bytes"), 96)
