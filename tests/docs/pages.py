"""Reads a page of the manual as steps that a test can take.

| In the page                            | Meaning                                                                    |
|----------------------------------------|----------------------------------------------------------------------------|
| `<!-- test: in SCENE -->`              | The steps from here on run in a new scene of scenes.py.                    |
| An `sh` block                          | Each command must exit 0, or with the code of its `# exits N` comment.     |
| A `console` block                      | The same for each `$ ` line. Its output is compared as output.py says.     |
| A block that starts with `# NAME.EXT`  | It is saved as that file. `config.yaml` is merged into the settings.       |
| Any other `python` block               | It runs as a program.                                                      |
| `<!-- test: run COMMAND -->`           | A step that the reader does not see.                                       |
| `<!-- test: until COMMAND -->`         | The same, repeated until it exits 0.                                       |
| `<!-- test: on NAME -->`               | The steps from here on run on another laptop, where `$USER` is NAME.       |
| `<!-- test: any host -->`              | The hosts in the next block's output may differ.                           |
| `<!-- test: varies -->`                | The numbers and the order of lines in the next block's output may differ.  |
| `<!-- test: at REGEX type KEYS -->`    | The next block's last command gets a terminal, and the test types into it. |
| `<!-- test: at REGEX run COMMAND -->`  | The same, but the test runs another command at that point.                 |
| `<!-- test: not run: REASON -->`       | No test can run the next block. It may not hold a `sky` command.           |
"""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]
SHELL_LANGUAGES = ("sh", "bash", "shell", "console")
_SKY_COMMAND = re.compile(r"(?<![\w-])sky( [a-z-]|\.\w+\()")


class PageError(Exception):
    """A page shows a command in a way that no test would run."""


@dataclass
class Reaction:
    """What the test does once a command's terminal shows `pattern`."""

    pattern: str
    action: str  # This is "type" or "run".
    text: str


@dataclass
class Command:
    text: str
    line: int
    shown: list[str] | None = None  # This is None where the page shows no output, as in an `sh` block.
    shown_at: int = 0  # This is the index of the page's line at which the output starts.
    varies: bool = False
    any_host: bool = False
    is_repeated: bool = False
    reactions: list[Reaction] = field(default_factory=list)

    @property
    def exit_code(self):
        return int(match[1]) if (match := re.search(r"# exits (\d+)", self.text)) else 0


@dataclass
class File:
    name: str
    content: str


@dataclass
class Laptop:
    user: str


@dataclass
class Part:
    """The steps of a page that run in one scene."""

    scene: str
    steps: list[Command | File | Laptop] = field(default_factory=list)


def name_of(page):
    return str(page.relative_to(CHECKOUT)).removeprefix("docs/").removesuffix(".md")


def parse(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


def read_parts(text):
    reader = _Reader()
    for token in parse(text):
        if token.type == "html_block":
            for marker in re.findall(r"<!-- test: (.*?) -->", token.content, re.DOTALL):
                reader.read_marker(marker, token.map[0] + 1)
        elif token.type in ("fence", "code_block"):
            reader.read_block(token.info.strip(), token.content, token.map[0] + 1)
    return reader.parts


class _Reader:
    def __init__(self):
        self.parts = []
        self._forget_markers()

    def _forget_markers(self):
        self._varies = self._any_host = self._is_excused = False
        self._reactions = []

    def _add(self, line, *steps):
        if not self.parts:
            raise PageError(f"Line {line}: no test runs this. Put <!-- test: in SCENE --> before it.")
        self.parts[-1].steps += steps

    def read_marker(self, marker, line):
        word, _, rest = marker.partition(" ")
        if word == "in":
            self.parts.append(Part(rest))
        elif word in ("run", "until"):
            self._add(line, Command(rest, line, is_repeated=word == "until"))
        elif word == "on":
            self._add(line, Laptop(rest))
        elif word == "at":
            self._reactions.append(Reaction(*shlex.split(rest)))
        elif marker == "varies":
            self._varies = True
        elif marker == "any host":
            self._any_host = True
        elif re.fullmatch(r"not run: .+", marker, re.DOTALL):
            self._is_excused = True
        else:
            raise PageError(f"Line {line}: unknown marker {marker!r}.")

    def read_block(self, language, content, line):
        named = re.match(r"# ([\w./-]+\.\w+)\n", content)
        if self._is_excused:
            if _SKY_COMMAND.search(re.sub(r"(?m)#.*", "", content)):
                raise PageError(f"Line {line}: a test must run every sky command.")
        elif named and self.parts and language not in SHELL_LANGUAGES:
            self._add(line, File(named[1], content))
        elif language in SHELL_LANGUAGES:
            commands = _read_commands(content, line, has_output=language == "console")
            for command in commands:
                command.varies, command.any_host = self._varies, self._any_host
            commands[-1].reactions = self._reactions
            self._add(line, *commands)
        elif language == "python":
            self._add(line, File("example.py", content), Command("python example.py", line))
        elif re.search(r"(?m)^(\$ |sky [a-z-]+(?!.* -> ))", content):
            raise PageError(f"Line {line}: no test runs this. Mark the block as sh or console.")
        self._forget_markers()


def _read_commands(content, first_line, *, has_output):
    commands = []
    for index, line in enumerate(content.splitlines(), first_line):
        if commands and commands[-1].text.endswith("\\"):
            commands[-1].text += f"\n{line}"
            commands[-1].shown_at = index + 1
        elif has_output and line.startswith("$ "):
            commands.append(Command(line[2:], index + 1, shown=[], shown_at=index + 1))
        elif has_output and commands:
            commands[-1].shown.append(line)
        elif line.strip() and not line.startswith("#"):
            commands.append(Command(line, index + 1))
    if not commands or (has_output and commands[0].shown is None):
        raise PageError(f"Line {first_line}: the block does not start with a command.")
    return commands
