"""Numbers, sizes and durations as people type them."""

import re

from sky.model.errors import InvalidInputError

_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
# As in SkyPilot, GB and GiB both mean 2**30 bytes: that is what clouds mean by a machine's "16 GB".
_GIB_PER_UNIT = {"k": 2.0**-20, "m": 2.0**-10, "g": 1.0, "t": 2.0**10, "p": 2.0**20}
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES_PER_UNIT = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text.strip()) is not None


def parse_number(text: str) -> float:
    """Parses a decimal number of zero or more."""
    if not is_number(text):
        raise InvalidInputError(f"expected a number such as 4 or 0.5, not {text!r}")
    return float(text.strip())


def parse_integer(text: str) -> int:
    """Parses a whole number, always in base ten: `010` is ten."""
    if not re.fullmatch(r"[-+]?[0-9]{1,18}(?:\.0*)?", text.strip()):
        raise InvalidInputError(f"expected a whole number, not {text!r}")
    return int(text.strip().partition(".")[0])


def parse_count(text: str) -> int:
    count = parse_integer(text)
    if count < 1:
        raise InvalidInputError(f"expected a whole number of 1 or more, not {text!r}")
    return count


def parse_bool(text: str) -> bool:
    truth = _TRUTH.get(text.strip().lower())
    if truth is None:
        raise InvalidInputError(f"expected true or false, not {text!r}")
    return truth


def parse_gib(text: str) -> float:
    """Parses a size into GiB, which is also the unit of a bare number."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgtp])i?b?)?", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise InvalidInputError(f"expected a size above 0, such as 16, 16GB or 512MB, not {text!r}")
    return float(match[1]) * _GIB_PER_UNIT[match[2] or "g"]


def parse_bytes(text: str) -> int:
    """Parses a size that names its unit, since a bare number could mean bytes as well as GiB."""
    if is_number(text):
        raise InvalidInputError(f"expected a size with its unit, such as 500MB or 8GB, not {text!r}")
    return round(parse_gib(text) * 2**30)


def parse_seconds(text: str, *, bare_unit: str = "s") -> float:
    """Parses a duration such as `90s`, `2h`, `1h30m` or `1-12:00:00`. A bare number counts `bare_unit`s."""
    compact = text.strip().lower()
    if clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):(\d\d):(\d\d)", compact):
        compact = "{}d{}h{}m{}s".format(*clock.groups("0"))
    if is_number(compact):
        compact += bare_unit
    part = rf"({_NUMBER})\s*([smhdw])\s*"
    if not re.fullmatch(f"(?:{part})+", compact):
        raise InvalidInputError(f"expected a duration such as 90s, 10m, 2h or 1h30m, not {text!r}")
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(part, compact))


def size_in_words(size: int) -> str:
    """Spells a number of bytes that are moved, in the decimal units of network speeds."""
    return next((f"{size / scale:.1f} {unit}" for unit, scale in _BYTES_PER_UNIT.items() if size >= scale), f"{size} B")


def plain_number(value: float) -> int | float:
    """Returns a whole number as an int, so that it is shown without `.0`."""
    return int(value) if value == int(value) else value
