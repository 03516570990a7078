"""Compares the output that a page shows with what a command printed.

Each shown line must be a line of the output, in the same order. A page may leave lines out, and `...` stands for any
text. Spacing does not count, and neither do the values that differ from run to run.
"""

import re

_UNSTABLE = (
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d)?",  # A time of day
    r"\b\d+\.\d+\.\d+\.\d+(:\d+)?",  # An address
    r"<?\b\d+(\.\d+)? ?(ms|s|m|min|h|d)\b( \d+[smh]\b)?",  # A duration
    r"\b\d+(\.\d+)? ?([kKMGT]i?)?B\b",  # A size
    r"(?<![.\d])\b[0-9a-f]{7,}\b",  # A commit, a digest or a cluster's id
)


_HOSTS = r"gpu\d(,gpu\d)*(:\d \(\w+\))?"


def _normalize(line, varies, any_host):
    if any_host:
        line = re.sub(_HOSTS, "#", line)
    for pattern in (*_UNSTABLE, r"[\d.]*\d") if varies else _UNSTABLE:
        line = re.sub(pattern, "#", line)
    return " ".join(line.split())


def first_missing(shown, output, *, varies=False, any_host=False):
    """Returns the first shown line that the output lacks, or None."""
    left = [_normalize(line, varies, any_host) for line in output.splitlines()]
    for line in shown:
        pieces = [piece.strip() for piece in _normalize(line, varies, any_host).split("...")]
        if not any(pieces):
            continue
        pattern = re.compile(".*".join(map(re.escape, pieces)))
        index = next((index for index, printed in enumerate(left) if pattern.fullmatch(printed)), None)
        if index is None:
            return line
        left = (left[:index] if varies else []) + left[index + 1 :]
    return None
