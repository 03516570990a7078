"""What --help shows for each command."""

import re

import click
import pytest

from sky.cli.commands import sky as root
from tests.compatibility.surface import commands

COMMANDS = {" ".join(path): command for path, command in commands() if not command.hidden}
MOST_FLAGS_IN_A_LIST = 12


def help_of(name, width=78):
    context = click.Context(COMMANDS[name], info_name=name, terminal_width=width, help_option_names=["-h", "--help"])
    return context.get_help()


def sections_of(text):
    """Maps each title to the first long flag, or the command, of each of its rows."""
    found = re.findall(r"^(\w[\w ]*):\n((?:  .*\n?)+)", text, re.MULTILINE)
    row = r"^  (?:-\w+, )?(\S+)"
    return {title: re.findall(row, body.replace("[no-]", ""), re.MULTILINE) for title, body in found}


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if not isinstance(command, click.Group)])
def test_an_example_and_the_common_flags_come_first_and_every_flag_is_listed_once(name):
    text = help_of(name)
    sections = sections_of(text)
    options = [one for one in COMMANDS[name].params if isinstance(one, click.Option) and not one.hidden]
    wanted = ["--help", *(next(flag for flag in one.opts if flag.startswith("--")) for one in options)]
    assert sorted(flag for flags in sections.values() for flag in flags) == sorted(wanted)
    assert text.index("Example") < text.index("ptions:")
    assert next(iter(sections)) == "Common options" or len(options) <= 8
    assert max(map(len, sections.values())) <= MOST_FLAGS_IN_A_LIST
    assert all(one.help for one in options)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_no_cut_summary_and_no_inner_words(name):
    assert not re.search(r"\w\.\.\.$|keeper|guardian|\bTEXT\b|x>=", help_of(name).partition("ptions:")[2], re.MULTILINE)


def test_launch_leads_with_the_flags_of_a_first_job():
    assert sections_of(help_of("sky launch"))["Common options"][:3] == ["--cluster", "--gpus", "--workdir"]


def test_the_commands_are_listed_in_groups():
    groups = sections_of(help_of("sky"))
    del groups["Options"]
    assert groups["Run jobs"][:2] == ["launch", "exec"]
    assert [name for names in groups.values() for name in names] == [
        name for name in root.list_commands(None) if f"sky {name}" in COMMANDS
    ]
