"""The docs as text: their commands parse, their links resolve, and they name what is public."""

import dataclasses
import inspect
import re
import shlex
from pathlib import Path

import pytest
import surface
from doc_pages import FENCE, PAGES, parameters
from repository import ROOT

import mtp_ops
from mtp_ops import SpeculativeConfig, SpeculativeDecoder, cli

COMMANDS = [
    pytest.param(line, id=page.name)
    for page in [ROOT / "README.md", *PAGES]
    for language, code in FENCE.findall(page.read_text("utf-8"))
    for line in code.splitlines()
    if language == "sh" and line.startswith("mtp-ops ")
]


@pytest.mark.parametrize("line", COMMANDS)
def test_each_command_has_true_options(line, tmp_path, monkeypatch):
    """This only parses it. tests/cli and tests/training run the commands."""
    monkeypatch.chdir(tmp_path)
    for name in ("prompts.jsonl", "chats.jsonl"):
        Path(name).touch()
    _, name, *arguments = shlex.split(line, comments=True)
    cli.main.commands[name].make_context(name, arguments).close()


def test_the_reference_names_the_decoders_whole_interface():
    decoder = SpeculativeDecoder
    functions = decoder, decoder.from_pretrained, decoder.generate, decoder.stream
    records = SpeculativeConfig, mtp_ops.GenerationResult, mtp_ops.Statistics, mtp_ops.StepTree
    keyword = inspect.Parameter.VAR_KEYWORD
    names = {name for each in functions for name, kind, _ in parameters(each) if kind != keyword}
    names |= {field.name for each in records for field in dataclasses.fields(each)}
    names |= {name for each in (decoder, *records) for name in dir(each) if name[0] != "_"}
    code = re.findall("`+([^`]+)`+", (ROOT / "docs/decoder.md").read_text("utf-8"))
    assert not names - set(re.findall(r"\w+", " ".join(code)))


def test_every_registered_op_is_in_the_docs():
    """They are all public, also those that only the backend calls."""
    ops = {line[5:].partition("(")[0] for line in surface.lines() if line.startswith("mtp::")}
    pages = "".join(page.read_text("utf-8") for page in PAGES)
    named = set(re.findall(r"\b(?:mtp_ops|torch\.ops\.mtp)\.(\w+)", pages))
    assert ops
    assert not ops - named


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", each.strip().lower()).replace(" ", "-") for each in headings]
    return {f"{slug}-{n}" if n else slug for slug in slugs for n in range(slugs.count(slug))}


def test_relative_links_resolve():
    links = [
        (page, link)
        for page in [*ROOT.glob("*.md"), *PAGES]
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub("`[^`]*`", "", prose(page)))
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links
    assert not broken
