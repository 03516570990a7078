"""The commands, files and links in the docs and in --help are real."""

import re
import shlex
from pathlib import Path

import click
import pytest

import sky
from sky.cli.commands import sky as root
from sky.operations.jobs.validate import validate
from tests.compatibility.surface import commands

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md"), *CHECKOUT.glob("examples/**/*.md")]
TASKS = sorted(CHECKOUT.glob("examples/**/*.yaml"))


def blocks(page, *languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    for line in (line for text in blocks(page, "sh", "console", "bash") for line in command_lines(text)):
        parse(line)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in CHECKOUT.glob("docs/*/*.md") if f"({page.relative_to(CHECKOUT)})" not in readme] == []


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


def test_the_api_page_names_all_of_the_api():
    page = (CHECKOUT / "docs/reference/api.md").read_text()
    assert [name for name in sky.__all__ if not re.search(rf"\b{name}\b", page)] == []
