"""The entry point of the `sky` program, which prepares the process before it loads anything slow."""

import gc
import os
import sys

_HIDDEN_PREFIX = "SKY_HIDDEN_ARGUMENT_"
_ASK_THE_HEAD = ("exec", "queue", "logs", "cancel", "show")  # Their first argument is a cluster.
_SECRET_FLAGS = ("--secret", "--env")  # --env may give the value of a variable that the task file declares secret.


def main() -> None:
    _hide_secrets()
    gc.disable()  # Most commands end sooner than a collection would pay off; `Terminal.step` turns it on.
    if len(sys.argv) > 2 and sys.argv[1] in _ASK_THE_HEAD and not sys.argv[2].startswith("-"):
        from sky.remote.relay import open_relay_early

        open_relay_early(sys.argv[2])
    from sky.cli.commands import run_command_line  # Loading it earlier would slow the steps above.

    os._exit(run_command_line())  # Tearing down the interpreter would take a tenth of a warm `sky exec`.


def _hide_secrets() -> None:
    """Restarts this command with its secrets in the environment, because every user can read a command line."""
    if restored := [name for name in os.environ if name.startswith(_HIDDEN_PREFIX)]:
        for name in restored:
            sys.argv[int(name.removeprefix(_HIDDEN_PREFIX))] = os.environ.pop(name)
        return
    words = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    joined = tuple(f"{flag}=" for flag in _SECRET_FLAGS)
    secret = [
        at
        for at in range(1, len(words))
        if words[at].startswith(joined) or (words[at - 1] in _SECRET_FLAGS and "=" in words[at])
    ]
    if secret:
        shown = ["***" if at in secret else word for at, word in enumerate(sys.argv)]
        interpreter = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        hidden = {f"{_HIDDEN_PREFIX}{at}": sys.argv[at] for at in secret}
        os.execve(sys.executable, [*interpreter, *shown[1:]], os.environ | hidden)
