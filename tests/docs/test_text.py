"""The links, words and command names in the docs and in --help are right."""

import itertools
import os
import re
import shlex

import click
import pytest

from sky.cli.commands import sky as root
from sky.operations.jobs.validate import validate
from tests.compatibility.surface import commands
from tests.docs import pages
from tests.docs.pages import CHECKOUT, PAGES, name_of

TEXTS = [*PAGES, *sorted(CHECKOUT.glob("examples/**/*.md"))]
TASKS = sorted(CHECKOUT.glob("examples/**/*.yaml"))
INNER_WORDS = re.compile(r"\b(keeper|guardian)s?\b", re.IGNORECASE)


def inline_tokens(page):
    return [child for token in pages.parse(page.read_text()) for child in token.children or ()]


def links(page):
    """Returns the file and the anchor of each link and image that stays inside the repository."""
    addresses = [token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens(page)]
    parts = [address.partition("#") for address in addresses if address and "://" not in address]
    return [((page.parent / target).resolve() if target else page, anchor) for target, _, anchor in parts]


def anchors(page):
    tokens = pages.parse(page.read_text())
    headings = [text.content for opening, text in itertools.pairwise(tokens) if opening.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def unknown_flags(text):
    """Lists the flags that the command in a sentence lacks. It raises click's error if there is no such command."""
    words = text.partition(" -- ")[0].split()[1:]
    command = root
    while isinstance(command, click.Group) and words and re.fullmatch(r"[a-z][a-z-]*", words[0]):
        _, command, words = command.resolve_command(click.Context(command), words)
    if command.hidden or isinstance(command, click.Group):
        return []
    known = {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}
    return [
        flag for flag in re.findall(r"(?<!\S)--?[a-z][a-z-]+", " ".join(words)) if flag[1] == "-" and flag not in known
    ]


def command_lines(text):
    return re.findall(r"^[#$ ]*(sky [a-z].*)", text.replace("\\\n", " "), re.MULTILINE)


def parse(line):
    """Raises click's error if the command or a flag does not exist, or an argument is missing."""
    words = shlex.split(re.split(r" (?:&&|\|) ", line)[0], comments=True)[1:]
    command, context = root, None
    while isinstance(command, click.Group):
        context = click.Context(command, parent=context)
        _, command, words = command.resolve_command(context, words)
    command.make_context(command.name, words, parent=context)


def test_a_wrong_command_would_be_noticed():
    for line in ("sky lunch", "sky launch --gpu 1", "sky logs"):
        with pytest.raises(click.UsageError):
            parse(line)


def test_a_wrong_flag_in_a_sentence_would_be_noticed():
    assert unknown_flags("sky jobs launch TASK --gpu 1 --retries 2 -- train --fast") == ["--gpu"]


@pytest.mark.parametrize("page", TEXTS, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    dead = [
        f"{os.path.relpath(file, page.parent)}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert dead == []


@pytest.mark.parametrize("page", TEXTS, ids=name_of)
def test_the_commands_and_flags_in_sentences_exist(page):
    named = [token.content for token in inline_tokens(page) if token.type == "code_inline"]
    assert [text for text in named if text.startswith("sky ") and unknown_flags(text)] == []


@pytest.mark.parametrize("page", [page for page in TEXTS if "internals" not in page.parts[-2:]], ids=name_of)
def test_a_page_for_users_names_no_inner_process(page):
    assert [line for line in page.read_text().splitlines() if INNER_WORDS.search(line)] == []


@pytest.mark.parametrize("page", sorted(CHECKOUT.glob("examples/**/*.md")), ids=name_of)
def test_the_commands_in_an_examples_readme_parse(page):
    blocks = [token.content for token in pages.parse(page.read_text()) if token.type == "fence"]
    lines = command_lines("".join(blocks))
    assert lines
    for line in lines:
        parse(line)


def test_the_index_leads_to_every_page():
    index = CHECKOUT / "docs/README.md"
    linked = {file for file, _ in links(index)} | {index}
    assert [name_of(page) for page in PAGES[1:] if page not in linked] == []


def test_the_pages_that_code_and_messages_name_exist():
    folders = ("sky", "tests", "benchmarks", "templates", "examples")
    files = [file for folder in folders for file in (CHECKOUT / folder).rglob("*") if file.is_file()]
    texts = {file: file.read_text(errors="replace") for file in files if file.suffix != ".pyc"}
    named = {(file.name, page) for file, text in texts.items() for page in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert [(file, page) for file, page in sorted(named) if not (CHECKOUT / page).exists()] == []


@pytest.mark.parametrize("task", TASKS, ids=lambda task: f"{task.parent.name}/{task.name}")
def test_an_example_is_valid_and_so_are_the_commands_in_its_comments(task):
    assert validate(str(task)).tasks[0].run
    for line in command_lines(task.read_text()):
        parse(line)


def test_every_command_has_an_example_that_parses():
    for path, command in commands():
        examples = (command.help or "").partition("Example")[2]
        assert command.hidden or " ".join(path) in examples, path
        for line in command_lines(examples):
            parse(line)
