"""The shell that a user gets in a job, and the text that a job's shell reads."""

# ~/.bashrc may choose GPUs, reorder PATH or change folder, so the job's variables and folder are put back after it.
# The shell is no login shell, since /etc/profile would replace the job's PATH. An image may have only sh.
JOB_SHELL = """\
case ${SHELL:-bash} in bash | */bash) ;; *) [ -x "$SHELL" ] && exec "$SHELL" ;; esac
[ -n "$BASH_VERSION" ] || exec sh
[ -t 0 ] || exec bash
exec bash --rcfile <(
    echo '[ -r ~/.bashrc ] && . ~/.bashrc'
    export -p
    printf 'cd %q\\n' "$PWD"
    echo 'PS1="(job $SKY_JOB_ID) $PS1"'
) -i
"""
# These are the names of the programs that count as shells among a job's processes.
SHELL_NAMES = frozenset(("bash", "sh", "dash", "ash", "zsh", "fish", "ksh", "csh", "tcsh"))


def encode_text(text: str) -> bytes:
    """Returns a command or a variable as UTF-8, since the client's locale may lack characters that a task file has.

    Bytes of the command line that were not valid text are passed on unchanged.
    """
    return text.encode(errors="surrogateescape")
