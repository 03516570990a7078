"""Imports a catalog from a price list, which is a CSV file of machines and prices."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from msgspec import structs

from sky.model.cluster import Machine
from sky.model.errors import InvalidInputError
from sky.model.gpu_names import type_of
from sky.model.reporter import Reporter
from sky.planning.catalog import Catalog, cached_catalog, cloud_named, cloud_names, store_catalog
from sky.providers.cloud.provider import Cloud

# A header may spell each column in these ways, whatever its case and punctuation. Messages show the first.
_COLUMNS = {
    "instance_type": ("InstanceType",),
    "cpus": ("vCPUs", "CPUs"),
    "memory": ("MemoryGiB", "MemoryGB"),
    "region": ("Region",),
    "zone": ("AvailabilityZone", "Zone"),
    "arch": ("Arch", "Architecture"),
    "gpu": ("GpuName", "AcceleratorName"),
    "gpu_count": ("GpuCount", "AcceleratorCount"),
    "gpu_memory": ("GpuMemoryMiB",),
    "gpu_info": ("GpuInfo",),
    "price": ("Price", "OnDemandUSDPerHour"),
    "spot_price": ("SpotPrice", "SpotUSDPerHour"),
    "cloud": ("Cloud", "Provider"),
}
_REQUIRED = ("instance_type", "cpus", "memory", "region")
_ARCHES = {"": "x86_64", "x86_64": "x86_64", "amd64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}
_NOT_A_GPU = re.compile(r"tpu|inferentia|trainium|gaudi|qualcomm|fpga|virtex|\bu30\b", re.IGNORECASE)
_NUMBERS = ("cpus", "memory", "gpu_count", "gpu_memory", "price", "spot_price")
# A number that matches this may hold thousands separators.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\s]\d{3})+([.,]\d+)?")
_SMALLEST_GPU_MIB = 256
_LINES_ABOVE_HEADER = 30
_LARGEST_FILE = 128 << 20


class _Row(NamedTuple):
    line: int
    cells: dict[str, str]  # The keys are those of _COLUMNS.


class PriceList(NamedTuple):
    machines: list[Machine]  # There is one for each row, and a row may cover only one zone.
    attachments: list[Machine]  # These GPUs are priced separately from any machine, and have no instance type.
    clouds: set[str]  # The clouds that the Cloud column names.
    unusable: int  # The number of rows with hardware that sky cannot run on.


def import_catalog(cloud_name: str | None, path: str, reporter: Reporter) -> Catalog:
    reporter.step(f"Reading {path}")
    listed = read_price_list(os.path.expanduser(path))
    cloud = cloud_named(cloud_name or _cloud_of(listed, path))
    if others := listed.clouds - {cloud.name}:
        raise InvalidInputError(f"{path} has rows of {min(others)}, not {cloud.name}. Import one file a cloud.")
    attachments = {(device.region, device.gpu, device.gpu_count): device for device in _by_region(listed.attachments)}
    used: set[object] = set()
    machines = []
    for row in _by_region(listed.machines):
        for machine in cloud.variants(row):
            key = (machine.region, machine.gpu, machine.gpu_count)
            if row.gpu or not machine.gpu:
                machines.append(machine)
            elif key in attachments:  # The row's own price leaves these GPUs out.
                machines += _with_attachment(machine, attachments[key])
                used.add(key)
    if not machines:
        raise InvalidInputError(f"{path} lists no machine that sky can use. The catalog is left as it was.")
    if listed.unusable:
        reporter.note(f"Left out {listed.unusable} rows: slices of GPUs, other accelerators or other processors.")
    if unused := {str(gpu) for _, gpu, _ in attachments} - {str(key[1]) for key in attachments if key in used}:
        reporter.warn(f"Left out {', '.join(sorted(unused))}: no machine in the file is known to hold them.")
    return store_catalog(cloud.name, machines, file=os.path.abspath(path))


def read_price_list(path: str) -> PriceList:
    rows, delimiter = _rows_of(path)
    # Where commas separate the cells, they are not the decimal mark.
    decimal_marks = {"."} if delimiter == "," else _decimal_marks(rows)
    machines: list[Machine | None] = []
    for row in rows:
        try:
            machines.append(_machine(row.cells, decimal_marks))
        except ValueError as error:
            raise _bad_line(path, row.line, error) from None
    return PriceList(
        [machine for machine in machines if machine and machine.instance_type],
        [machine for machine in machines if machine and not machine.instance_type],
        {row.cells["cloud"].lower() for row in rows} - {""},
        machines.count(None),
    )


def _rows_of(path: str) -> tuple[list[_Row], str]:
    lines = io.StringIO(_text_of(path), newline="").readlines()
    skipped, delimiter = _find_header(lines)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, strict=True)
    records = (cells for cells in reader if any(map(str.strip, cells)))
    rows = []
    try:
        header = next(records, [])
        positions = _positions(header)
        if missing := [_COLUMNS[key][0] for key in _REQUIRED if key not in positions]:
            raise ValueError(f"the header lacks {', '.join(missing)}")
        for cells in records:
            if len(cells) != len(header):
                raise ValueError(f"the header has {len(header)} columns, but this row has {len(cells)}")
            named = dict.fromkeys(_COLUMNS, "") | {key: cells[at].strip() for key, at in positions.items()}
            rows.append(_Row(skipped + reader.line_num, named))
    except (ValueError, csv.Error) as error:
        raise _bad_line(path, skipped + max(1, reader.line_num), error) from None
    return rows, delimiter


def _bad_line(path: str, line: int, error: Exception) -> InvalidInputError:
    return InvalidInputError(f"{path}, line {line}: {error}. Correct the file.")


def _text_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise InvalidInputError(
                f"{path} is larger than the limit of {_LARGEST_FILE >> 20} MiB. "
                "Keep only the rows of machines, in the regions that you use."
            )
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not text in UTF-8 or UTF-16. Export it as CSV in UTF-8.") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Returns the index and the delimiter of the line that names the most columns. A title may stand above it."""
    candidates = product(range(min(len(lines), _LINES_ABOVE_HEADER)), ",;\t")
    return max(candidates, key=lambda one: len(_positions(lines[one[0]][:10_000].split(one[1]))), default=(0, ","))


def _positions(header: list[str]) -> dict[str, int]:
    keys = {name.lower(): key for key, names in _COLUMNS.items() for name in names}
    names = [re.sub(r"[^a-z]", "", cell.lower()) for cell in header]
    return {keys[name]: at for at, name in enumerate(names) if name in keys}


def _decimal_marks(rows: list[_Row]) -> set[str]:
    """Returns the marks, point or comma, that the file uses in numbers where they cannot separate thousands."""
    texts = {row.cells[key].removeprefix("$") for row in rows for key in _NUMBERS}
    return {mark for text in texts if not _GROUPED.fullmatch(text) for mark in ".," if mark in text}


def _number(key: str, cell: str, decimal_marks: set[str]) -> float | None:
    column, text = _COLUMNS[key][0], cell.removeprefix("$")
    if text.lower() in ("", "nan", "n/a", "-"):
        return None
    if _GROUPED.fullmatch(text) and not _has_three_decimals(key, text, decimal_marks):
        raise ValueError(
            f"{column} is {cell!r}, which may hold a thousands separator; "
            "write it without one, or with other than three decimals"
        )
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{column} must be a number of 0 or more, not {cell!r}")
    if key == "gpu_memory" and 0 < value < _SMALLEST_GPU_MIB:
        raise ValueError(f"{column} is {cell!r}, which is less than any GPU has; give it in MiB")
    return value


def _has_three_decimals(key: str, text: str, decimal_marks: set[str]) -> bool:
    """Whether a number such as 1.152 is sure to be a fraction."""
    marks = [letter for letter in text if not letter.isdigit()]
    if marks not in (["."], [","]) or key == "gpu_memory":
        return False
    if not decimal_marks:
        return key in ("price", "spot_price")  # No machine costs a thousand dollars an hour.
    return decimal_marks == set(marks)


def _machine(row: dict[str, str], decimal_marks: set[str]) -> Machine | None:
    """Returns None for a valid row that sky cannot use: a slice of a GPU, or another accelerator or processor."""

    def number(key: str) -> float | None:
        return _number(key, row[key], decimal_marks)

    for key in ("instance_type", "region", "zone"):
        if not row[key].isprintable():
            raise ValueError(f"{_COLUMNS[key][0]} holds a character that no name has: {row[key]!r}")
    cpus, memory, count = number("cpus"), number("memory"), number("gpu_count")
    # Price lists write 0 where they know no price.
    price, spot_price = number("price") or None, number("spot_price") or None
    arch = next((_ARCHES[name] for name in row["arch"].lower().split("|") if name in _ARCHES), None)
    if _NOT_A_GPU.search(row["gpu"]) or arch is None:
        return None
    needed = {"region": row["region"], "instance_type": row["instance_type"] or row["gpu"]}
    given = {"cpus": cpus, "memory": memory} if row["instance_type"] else {}
    if count and not row["gpu"]:
        raise ValueError("it counts GPUs but does not name them")
    if row["gpu"] and count is None:
        raise ValueError(f"it names the GPU {row['gpu']} but gives no count")
    if missing := [_COLUMNS[key][0] for key, value in (needed | given).items() if not value]:
        raise ValueError(f"it gives no {' and no '.join(missing)}")
    if row["gpu"] and not (count and count.is_integer()):
        return None
    described = re.search(r"'SizeInMiB': (\d+)", row["gpu_info"])
    gpu_memory = round(number("gpu_memory") or int(described[1] if described else 0)) or None
    gpu = type_of(row["gpu"], gpu_memory) if row["gpu"] else None
    return Machine(
        instance_type=row["instance_type"],
        region=row["region"],
        # A zone's id, such as use1-az1, stands for a different zone name in each account.
        zones=(row["zone"],) if row["zone"].startswith(row["region"]) else (),
        cpus=cpus or 0,
        memory_gib=memory or 0,
        arch=arch,
        gpu=gpu,
        gpu_count=int(count or 0),
        gpu_memory_mib=gpu_memory if gpu else None,
        price=price,
        spot_price=spot_price,
    )


def _cloud_of(listed: PriceList, path: str) -> str:
    """Tells whose list this is from its Cloud column, its name, its folder's name or its regions, in that order."""
    regions = {machine.region for machine in listed.machines}
    folder, name = os.path.split(os.path.abspath(path).lower())
    for words in (listed.clouds, re.findall(r"[a-z]+", name), [os.path.basename(folder)]):
        if len(named := [cloud for cloud in cloud_names() if cloud in words]) == 1:
            return named[0]
    if len(named := [cloud for cloud in cloud_names() if regions & _known_regions(cloud_named(cloud))]) == 1:
        return named[0]
    raise InvalidInputError(
        f"{path} does not tell which cloud it is of. "
        f"Name it: sky catalog update {'|'.join(cloud_names())} --from {path}"
    )


def _known_regions(cloud: Cloud) -> set[str]:
    catalog = cached_catalog(cloud.name)
    return {*(cloud.regions() or ()), *(catalog.regions if catalog else ())}


def _by_region(rows: Iterable[Machine]) -> Iterator[Machine]:
    """Joins the rows of a region's zones, at the highest of their prices: a launch may land in any."""
    groups: dict[object, list[Machine]] = {}
    for row in rows:
        groups.setdefault((row.instance_type, row.region, row.gpu, row.gpu_count), []).append(row)
    for group in groups.values():
        yield structs.replace(
            group[0],
            zones=tuple(sorted({zone for row in group for zone in row.zones})),
            price=max((row.price for row in group if row.price), default=None),
            spot_price=max((row.spot_price for row in group if row.spot_price), default=None),
        )


def _with_attachment(host: Machine, gpus: Machine) -> Iterator[Machine]:
    zones = tuple(zone for zone in host.zones or gpus.zones if zone in (gpus.zones or host.zones))
    if zones or not (host.zones and gpus.zones):
        yield structs.replace(
            host,
            zones=zones,
            gpu_memory_mib=host.gpu_memory_mib or gpus.gpu_memory_mib,
            price=host.price and gpus.price and round(host.price + gpus.price, 6),
            spot_price=host.spot_price and gpus.spot_price and round(host.spot_price + gpus.spot_price, 6),
        )
