"""Does all that needs a tokenizer: prompts' ids, replies' texts, stop strings and grammars."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from mtp_ops.engine.arguments import CallArguments, for_each, listed
from mtp_ops.engine.outputs import BROKEN_CHARACTER
from mtp_ops.engine.request import Request
from mtp_ops.hf.checkpoints.folder import Folder
from mtp_ops.hf.requests.grammar import GrammarCompiler
from mtp_ops.hf.requests.stop_strings import StopStrings, check_stop_strings

# A tokenizer may drop a text's first space, so a reply is decoded after the end of its prompt.
_CONTEXT_TOKENS = 16
_KEPT_STOP_RULES = 8


class TextCodec:
    """Reads the tokenizer from the model's folder when it is first needed, unless it is given."""

    def __init__(self, open_folder: Callable[[], Folder | None], tokenizer: Any = None) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
            raise TypeError(
                f"tokenizer must be one of transformers' tokenizers, got {type(tokenizer).__name__}"
            )
        self._open_folder, self._tokenizer = open_folder, tokenizer
        self._stop_rules: dict[tuple[str, ...], StopStrings] = {}
        self._grammars: dict[int, GrammarCompiler] = {}  # by the width of the head
        self._copy: tuple[object, Any] = None, None

    def find_tokenizer(self) -> Any:
        """Returns None if there is none."""
        if self._tokenizer is None and (folder := self._open_folder()) is not None:
            self._tokenizer = folder.tokenizer()
        return self._tokenizer

    @property
    def tokenizer(self) -> Any:
        if self.find_tokenizer() is None:
            raise ValueError(
                "text needs a tokenizer, and the model's folder has none; give the decoder one as "
                "tokenizer=, or use token ids"
            )
        return self._tokenizer

    def _own_tokenizer(self) -> Any:
        """Returns a copy, since a call in any thread sets a tokenizer's truncation and padding."""
        tokenizer = self.tokenizer
        edits = tokenizer.get_added_vocab(), tokenizer.num_special_tokens_to_add()
        if edits != self._copy[0]:
            self._copy, self._stop_rules, self._grammars = (edits, copy.deepcopy(tokenizer)), {}, {}
        return self._copy[1]

    def encoded(self, prompts: object) -> tuple[object, set[int]]:
        """Returns the prompts with ids in place of strings and chats, and where those were."""
        rows = [prompts] if _is_text(prompts) else listed(prompts)
        if not isinstance(rows, list):
            return prompts, set()
        places = {place for place, row in enumerate(rows) if _is_text(row)}
        encode = self._own_tokenizer() if places else None
        rows = [self._ids(encode, i, row) if i in places else row for i, row in enumerate(rows)]
        return rows, places

    def _ids(self, encode: Any, place: int, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return list(encode(prompt).input_ids)
        return list(encode(self._rendered(place, prompt), add_special_tokens=False).input_ids)

    def _rendered(self, place: int, chat: Sequence[Any]) -> str:
        """As in transformers' pipeline, a last message of the assistant's is continued."""
        name = f"prompts[{place}]"
        _check_chat(name, chat)
        if not self.tokenizer.chat_template:
            raise ValueError(f"{name} is a chat, but the tokenizer has no chat template")
        continues = chat[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                list(chat),
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise ValueError(f"the chat template refused {name}: {error}") from error

    def detokenizer_after(self, prompt: Sequence[int]) -> Callable[[list[int]], str]:
        """Returns a function that gives the text of a reply to this prompt."""
        return functools.partial(self._decode, list(prompt[-_CONTEXT_TOKENS:]))

    def _decode(self, context: list[int], reply: list[int]) -> str:
        before, after, alone = self.tokenizer.batch_decode(
            [context, context + reply, reply],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        # The prompt may end in part of a character, which the reply completes.
        for prefix in (before, before.rstrip(BROKEN_CHARACTER)):
            if after.startswith(prefix):
                return after[len(prefix) :]
        return alone

    def stop_rule(self, stop_strings: object) -> StopStrings | None:
        """The latest rules are kept, since making one reads the whole vocabulary."""
        if not (strings := check_stop_strings(stop_strings)):
            return None
        tokenizer = self._own_tokenizer()
        rule = self._stop_rules.pop(strings, None) or StopStrings(tokenizer, strings)
        self._stop_rules = dict([*self._stop_rules.items(), (strings, rule)][-_KEPT_STOP_RULES:])
        return rule

    def give_grammars(self, requests: list[Request], given: CallArguments, vocabulary: int) -> None:
        """Each schema or regex is checked and compiled once, however many replies follow it."""
        if not requests or (given.json_schema is None and given.regex is None):
            return
        tokenizer, prompts = self._own_tokenizer(), requests[-1].prompt_index + 1
        if vocabulary not in self._grammars:
            self._grammars = {vocabulary: GrammarCompiler(tokenizer, vocabulary)}
        compile = functools.partial(self._grammars[vocabulary].compile, requests[0].stop_ids)
        schemas = for_each("json_schema", given.json_schema, prompts, lambda schema: schema)
        regexes = for_each("regex", given.regex, prompts, lambda regex: regex)
        compiled = {}
        for request in requests:
            schema, regex = schemas[request.prompt_index], regexes[request.prompt_index]
            if schema is not None or regex is not None:
                if (key := (id(schema), id(regex))) not in compiled:
                    compiled[key] = compile(json_schema=schema, regex=regex)
                request.grammar = compiled[key]()


def _is_text(prompt: object) -> bool:
    """A chat is a list of messages, each of them a mapping."""
    if isinstance(prompt, list | tuple) and prompt:
        return isinstance(prompt[0], Mapping) and "input_ids" not in prompt[0]
    return isinstance(prompt, str)


def _check_chat(name: str, messages: Sequence[Any]) -> None:
    for message in messages:
        if not isinstance(message, Mapping) or "role" not in message:
            raise ValueError(f"each message of {name} must be a dict with a role, got {message!r}")
        # A template would write an image's placeholder, for which no pixels would come.
        content = message.get("content")
        for part in content if isinstance(content, list) else []:
            if isinstance(part, Mapping) and (kind := part.get("type")) != "text":
                raise ValueError(
                    f"{name} has a part of type {kind!r}, and the decoder reads only text. Images "
                    f"go to model.generate(..., custom_generate=decoder)"
                )
