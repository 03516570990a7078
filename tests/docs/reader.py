"""Takes a page's steps on a test laptop, as a reader of the manual would."""

import re
import shlex
import time
from subprocess import STDOUT

import yaml

from tests.docs.output import first_missing
from tests.docs.pages import Command, File
from tests.screen import Screen

CONFIG = "~/.local/share/sky/config.yaml"
# A reader takes a while between commands, so the test repeats one that only reads until it shows what the page does.
_ONLY_READS = re.compile(r"sky (jobs )?(queue|logs|status|top|show|hosts list)\b")
# Whether a step is slow enough to get a line of progress differs from run to run, so pages show none.
_PROGRESS = re.compile(r"([A-Z][a-z]+ing:?|(Job|Cluster) \S+ is) .*\.\.\.|[\u2800-\u28ff] .*")
# Each command gets the folder and the variables that the one before it left.
_IN_ONE_SHELL = """. /tmp/reader.sh 2> /dev/null || cd ~/project
trap 'code=$?; {{ export -p; printf "cd %q\\n" "$PWD"; }} > /tmp/reader.sh; exit $code' EXIT
{}
"""


class Reader:
    """`problems` lists the commands that did not do as the page says, and `outputs` what they printed instead."""

    def __init__(self, scene, *, patience=60):
        self._scene, self._laptop, self._patience = scene, scene.laptop, patience
        self.problems, self.outputs = [], []

    def take(self, step):
        if isinstance(step, Command):
            self._check(step)
        elif isinstance(step, File):
            self._save(step)
        else:
            self._laptop = self._scene.laptop_of(step.user)

    def _folder(self):
        return self._laptop.run(_IN_ONE_SHELL.format("pwd")).stdout.strip()

    def _save(self, file):
        content = self._scene.as_real(file.content)
        if file.name == "config.yaml":
            path = self._laptop.path(CONFIG)
            settings = yaml.safe_load(path.read_text()) if path.exists() else {}
            self._laptop.write_config(_merge(settings or {}, yaml.safe_load(content)))
        else:
            self._laptop.write(f"{self._folder()}/{file.name}", content)

    def _check(self, command):
        may_repeat = command.is_repeated or (command.shown and _ONLY_READS.match(command.text))
        deadline = time.monotonic() + (self._patience if may_repeat else 0)
        while True:
            exit_code, output = self._run_on_terminal(command) if command.reactions else self._run(command.text)
            output = self._scene.as_shown(output)
            missing = first_missing(command.shown or [], output, varies=command.varies, any_host=command.any_host)
            if (exit_code == command.exit_code and missing is None) or time.monotonic() > deadline:
                break
            time.sleep(0.5)
        print(f"$ {command.text}\n{output}", end="", flush=True)
        if exit_code != command.exit_code:
            self.problems.append(f"Line {command.line}: `{command.text}` exited {exit_code}:\n{output}")
        elif missing is not None:
            self.problems.append(f"Line {command.line}: `{command.text}` did not print {missing!r}:\n{output}")
        if exit_code == command.exit_code and (missing is not None or command.shown == []):
            self.outputs.append((command, output))

    def _run(self, text):
        script = _IN_ONE_SHELL.format(self._scene.as_real(text))
        done = self._laptop.run(script, check=False, stderr=STDOUT, timeout=self._scene.timeout)
        return done.returncode, done.stdout

    def _run_on_terminal(self, command):
        program, *arguments = shlex.split(self._scene.as_real(command.text).replace("\\\n", ""), comments=True)
        assert program == "sky", "Only a sky command can have a terminal."
        with Screen(self._laptop, *arguments, cwd=self._folder()) as screen:
            for reaction in command.reactions:
                match = screen.expect(reaction.pattern)
                if reaction.action == "type":
                    screen.type(reaction.text.encode().decode("unicode_escape"))
                else:
                    self._check(Command(match.expand(reaction.text), command.line, is_repeated=True))
            return screen.exit_code(), screen.text


def _merge(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merge(old.get(key), value) for key, value in new.items()}


def with_outputs(text, outputs):
    """Returns the page's text with these commands' real output in place of what it showed."""
    lines = text.splitlines()
    for command, output in sorted(outputs, key=lambda pair: -pair[0].shown_at):
        printed = [line.rstrip() for line in output.splitlines() if not _PROGRESS.fullmatch(line)]
        lines[command.shown_at : command.shown_at + len(command.shown)] = printed
    return "\n".join(lines) + "\n"
