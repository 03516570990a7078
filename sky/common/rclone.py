"""Runs rclone against one bucket, on the client or on a host."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from sky.model.buckets import Location, explain, rclone_environment
from sky.model.errors import SkyError
from sky.model.reporter import Meter

_FEW_TRIES = ("--retries=1", "--low-level-retries=2", "--timeout=30s")
_WITH_STATISTICS = ("--stats=500ms", "--stats-one-line", "--stats-log-level=NOTICE", "--log-level=NOTICE")
# rclone then logs lines such as "NOTICE: 12.5 MiB / 1 GiB, 1%, 25 MiB/s, ETA 40s".
_STATISTICS = rb"NOTICE: +([\d.]+) ((?:[KMGTP]i)?B) / ([\d.]+) ((?:[KMGTP]i)?B), "
_UNITS = (b"B", b"KiB", b"MiB", b"GiB", b"TiB", b"PiB")


def with_saved_settings(location: Location, variables: Mapping[str, str]) -> dict[str, str]:
    """Adds what ~/.cloudflare holds, which is where SkyPilot's users keep their R2 account."""
    saved = {}
    if location.scheme == "r2":
        folder = f"{variables.get('HOME', '')}/.cloudflare"
        with suppress(OSError), open(f"{folder}/accountid", errors="replace") as file:
            saved["CLOUDFLARE_ACCOUNT_ID"] = file.read().strip()
        if os.path.isfile(f"{folder}/r2.credentials"):
            saved["R2_SHARED_CREDENTIALS_FILE"] = f"{folder}/r2.credentials"
    return saved | dict(variables)


def _bytes(number: bytes, unit: bytes) -> int:
    return round(float(number) * (1 << 10 * _UNITS.index(unit)))


class Rclone:
    def __init__(
        self,
        program: str,
        location: Location,
        variables: Mapping[str, str],
        *,
        anonymous: bool = False,
        may_create: bool = False,
    ) -> None:
        self.program, self.location = program, location
        variables = with_saved_settings(location, variables)
        self.environment = rclone_environment(location, variables, anonymous=anonymous, may_create=may_create)

    def run(self, action: str, *arguments: str) -> bytes:
        """Returns what rclone printed. If it fails, `action` follows "Cannot" in the error."""
        done = subprocess.run(
            [self.program, *arguments], env=self.environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode != 0:
            raise self._failure(action, done.stderr)
        return done.stdout

    def copy(self, action: str, meter: Meter, *arguments: str) -> None:
        """Runs `rclone copy`, and passes its statistics to the meter. The size grows as rclone finds more files."""
        command, errors = [self.program, "copy", *_WITH_STATISTICS, *arguments], []
        with subprocess.Popen(
            command, env=self.environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process:
            for line in process.stderr or ():
                if found := re.search(_STATISTICS, line):
                    meter.done, meter.size = _bytes(found[1], found[2]), _bytes(found[3], found[4])
                else:
                    errors.append(line)
        if process.returncode != 0:
            raise self._failure(action, b"".join(errors))

    def first_object(self) -> str | None:
        """Returns the name of one object at the location, without listing them all."""
        with tempfile.TemporaryFile() as errors:
            with subprocess.Popen(
                [self.program, "lsf", "--recursive", "--files-only", *_FEW_TRIES, self.location.remote],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            ) as listing:
                assert listing.stdout is not None
                if line := listing.stdout.readline():
                    listing.kill()
                    return os.fsdecode(line.removesuffix(b"\n"))
            if listing.returncode == 0:
                return None
            errors.seek(0)
            raise self._failure(f"read {self.location}", errors.read())

    def is_one_object(self, first_object: str | None) -> bool:
        """Whether the location names a single object rather than a folder."""
        if not self.location.path or first_object != self.location.path.rpartition("/")[2]:
            return False
        return b'"IsDir": false' in self.run(f"read {self.location}", "lsjson", "--stat", self.location.remote)

    def _failure(self, action: str, stderr: bytes) -> SkyError:
        return SkyError(explain(action, stderr.decode(errors="replace"), self.environment, self.location.scheme))
