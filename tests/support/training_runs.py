"""Runs `mtp-ops train` on a tiny model."""

import copy

import torch
from checkpoints import VOCABULARY, checkpoint, edited, load
from click.testing import CliRunner
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mtp_ops.cli import main
from mtp_ops.training import saving

TEMPLATE = (
    "{% for m in messages %}{{ ['user', 'assistant', 'system'].index(m.role) + 90 }} "
    "{{ m.content }} {% endfor %}{% if add_generation_prompt %}91{% endif %}"
)


def number_tokenizer(template=TEMPLATE):
    """A number stands for its own id, and any other word for 1."""
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, "1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


class Run:
    """`meanwhile` is called between training and saving, and `head` then has the drafter."""

    def __init__(self, monkeypatch, folder):
        self.base = edited(checkpoint("llama"), folder / "base")
        number_tokenizer().save_pretrained(self.base)
        self.output, self.head, self.meanwhile = folder / "new" / "output", None, lambda: None
        self.data = folder / "prompts.txt"
        self.data.write_text("\n".join(f"{n} {n * 7 % 90} {n * n % 90}" for n in range(2, 42)))
        save = saving.save

        def keep_and_save(module, *arguments):
            self.head = copy.deepcopy(module)
            self.meanwhile()
            return save(module, *arguments)

        monkeypatch.setattr(saving, "save", keep_and_save)

    def _invoke(self, options):
        given = ["--model", self.base, "--output", self.output, "--data", self.data]
        given += ["--device", "cpu", "--reply-tokens", 6, "--batch-tokens", 12]
        given += [] if {"--steps", "--tokens"} & set(options) else ["--steps", 2]
        arguments = ["train", *map(str, [*given, *options])]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def run(self, *options):
        """Returns what it printed."""
        result = self._invoke(options)
        assert result.exit_code == 0, result.output
        return result.output

    def fails(self, *options):
        result = self._invoke(options)
        assert result.exit_code
        return result.output

    def check_head(self, folder, **settings):
        decoder = load(folder, **settings)
        [loaded] = decoder.mtp_modules
        expected = {k: v.to("cpu", decoder.model.dtype) for k, v in self.head.state_dict().items()}
        torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
        return decoder
