"""The `sudo` of a container. The real one is setuid, which has no effect there, so this one changes the ids it sees."""

import getopt
import os
import pwd
import re
import shlex
import sys

from sky.agent.containers.identity import become
from sky.agent.workdir.view_driver import inherited_variables, restore_signals

_SHORT_OPTIONS = "AbEHiKklnPSsVvC:D:g:p:u:"
_LONG_OPTIONS = (
    *("askpass", "set-home", "login", "non-interactive", "stdin", "shell", "version", "validate", "list"),
    *("reset-timestamp", "remove-timestamp", "preserve-groups", "background", "chdir=", "group=", "prompt=", "user="),
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def main(arguments: list[str]) -> None:
    """The command always keeps the caller's variables, as under `sudo -E`."""
    # getopt has no long option whose value may be left out, so it is shown -E in place of --preserve-env[=NAMES].
    shown = ["-E" if word.partition("=")[0] == "--preserve-env" else word for word in arguments]
    pairs, rest = getopt.getopt(shown, _SHORT_OPTIONS, _LONG_OPTIONS)
    command = arguments[len(arguments) - len(rest) :]
    options, variables = dict(pairs), inherited_variables()
    while command and _ASSIGNMENT.match(command[0]):
        name, _, value = os.fsencode(command.pop(0)).partition(b"=")
        variables[name] = value
    if options.keys() & {"-i", "--login", "-s", "--shell"}:
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        command = [shell, "-c", shlex.join(command)] if command else [shell]
    if not command or options.keys() & {"-l", "--list"}:
        return  # `sudo -v` and the like only ask whether sudo works.
    uid, gid, home = _target(options.get("-u") or options.get("--user") or "root")
    variables |= {b"SUDO_UID": b"%d" % os.getuid(), b"SUDO_USER": variables.get(b"USER", b"root")}
    if uid != os.getuid():
        variables[b"HOME"] = os.fsencode(home)
    variables[b"PATH"] = variables.get(b"PATH", b"/usr/bin:/bin") + b":/usr/sbin:/sbin"
    if folder := options.get("-D") or options.get("--chdir"):
        os.chdir(folder)
    become(uid, gid)
    restore_signals()
    if not options.keys() & {"-b", "--background"} or os.fork() == 0:
        os.execvpe(command[0], command, variables)


def _target(name: str) -> tuple[int, int, str]:
    if name in ("root", "#0"):
        return 0, 0, "/root"
    try:
        user = pwd.getpwuid(int(name[1:])) if name.startswith("#") else pwd.getpwnam(name)
    except (KeyError, ValueError):
        sys.exit(f"sudo: unknown user {name}")
    return user.pw_uid, user.pw_gid, user.pw_dir


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except getopt.GetoptError as error:
        sys.exit(f"sudo: {error} in a container of sky's. Leave it out.")
    except OSError as error:
        sys.exit(f"sudo: {shlex.join(sys.argv[1:])}: {error.strerror}")
