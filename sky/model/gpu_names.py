"""GPU type names: derived by rule from what a host reports, and compared with what a user types."""

import re
from collections import Counter
from functools import lru_cache
from typing import Literal, NamedTuple

from sky.model.gpus import Gpu

# These GPUs come in several sizes. The bare name means the size given here, in GB, and the others get a suffix.
_USUAL_SIZE = {"A100": 40, "A800": 40, "V100": 16, "P100": 16}
# Drivers report less than the size on the box: a T4 of 16 GB has 15,109 MiB, and an L4 of 24 GB has 23,034 MiB.
_REPORTED_MIB_PER_GB = 930
_SIZES = (12, 16, 32, 40, 64, 80, 96)

# The patterns are compiled on first use, since a `sky exec` that names no GPU type needs none of them.
_PLAIN_NAME = r"([A-Z]?[0-9]{1,4}[A-Z]?|RTXPRO[0-9]{4})(?:-([0-9]{2,3})GB)?"  # Examples are T4, 1080 and A100-80GB.
_MIG_PROFILE = r"(?:MIG[ _-]*)?((?:\d+C\.)?\d+G\.\d+GB(?:[+.-](?:ME|GFX)(?:\.ALL)?)?)$"
_BRAND = (
    r"(NVIDIA|CORPORATION|GEFORCE|TESLA|QUADRO|GRID|JETSON|GTX|RTX|AMD|INSTINCT|RADEON"
    r"|(?:GT|RX)(?= ?(?:\d|VEGA))|AI(?= PRO)|PRO(?= ?[A-Z]{1,2} ?\d)) ?"
)
_SIZE = r" (\d{1,3}) ?G(?:I?B)?\b"
_SIZE_WITHOUT_SPACE = r"^([A-Z]+\d00)(\d{2,3}GB)"
_FORM_FACTOR = r"(SXM\d?|PCIE|NVL(?:INK)?)"
# The model ends where its packaging, memory or edition begins.
_AFTER_MODEL = (
    r" (?:SXM\d?|PCIE?|NVL\w*|HBM\w*|DGXS|FHHL|OAM|VF|PG\d+|MEGA|GPU|GENERATION|BLACKWELL|SERVER|WORKSTATION"
    r"|COLLECTORS|OEM|REV|LITE|LHR|WITH|MAX ?Q|\d{1,3} ?G(?:I?B)?)\b"
)
# Clouds abbreviate the Workstation and Server editions, which are one type.
_SHORT_EDITION = r"(PRO ?\d{4}) ?(?:WS|WK|SE|S)\b"
_ADA = r"(?<=[\d F])ADA(?=\b|LAPTOP)"
_LAPTOP = r"LAPTOP|MOBILE"
_AMD_TYPE = r"MI\d|RX|[WR]\d{4}|V[5-7]\d0|Radeon|AMD"
_RAY_RESOURCES = {"", "CPU", "GPU", "TPU", "NPU", "HPU", "MEMORY", "BUNDLE"}


class _Name(NamedTuple):
    shown: str  # This leaves out the size and the MIG profile.
    key: str  # Names are compared by this, which also leaves out the series and punctuation.
    size_gb: int | None
    mig_profile: str


def type_of(reported: str, memory_mib: int | None = None) -> str:
    """Returns the type of the GPU that a tool or a user calls `reported`, in letters, digits, dots and hyphens."""
    name = _parse(reported)
    parts = ["Unknown" if name.shown.upper() in _RAY_RESOURCES else name.shown]
    if usual := _USUAL_SIZE.get(name.key):
        size = name.size_gb
        if size is None and memory_mib and not name.mig_profile:
            size = min(_SIZES, key=lambda candidate: abs(candidate * 1024 - memory_mib))
        if size not in (None, usual):
            parts.append(f"{size}GB")
    if name.mig_profile:
        parts.append(name.mig_profile)
    return "-".join(parts)


@lru_cache(maxsize=4096)
def matches(requested: str, gpu_type: str) -> bool:
    """Whether a GPU of `gpu_type` serves a request for `requested`."""
    wanted, gpu = _parse(requested), _parse(gpu_type)
    if wanted.mig_profile != gpu.mig_profile:
        return False
    if not wanted.key:
        return bool(wanted.mig_profile)
    if wanted.key != gpu.key:
        return False
    if wanted.size_gb is None or gpu.key not in _USUAL_SIZE:
        return True
    return wanted.size_gb == (gpu.size_gb or _USUAL_SIZE[gpu.key])


def serves(gpu: Gpu, requested: str) -> bool:
    if gpu.granted_for is not None and matches(requested, gpu.granted_for):
        return True
    return matches(requested, gpu.type) and has_size(gpu.memory_mib, requested)


def has_size(memory_mib: int | None, requested: str) -> bool:
    """Whether a GPU has the size that a name such as H100-94GB gives. A GPU whose memory is unknown may have it."""
    if not memory_mib or not names_a_size(requested):
        return True
    return memory_mib >= (_parse(requested).size_gb or 0) * _REPORTED_MIB_PER_GB


def names_a_size(requested: str) -> bool:
    """Whether the name gives a size that only a GPU's memory can confirm, since its type does not."""
    name = _parse(requested)
    return name.size_gb is not None and not name.mig_profile and name.key not in _USUAL_SIZE


def comparable(name: str) -> str:
    """Returns the model alone, for finding near misses."""
    return _parse(name).key


def is_mig_slice(gpu_type: str) -> bool:
    return bool(_parse(gpu_type).mig_profile)


def declared_gpus(counts: dict[str, int]) -> tuple[Gpu, ...]:
    """Returns the GPUs that config.yaml declares, in order. A size in the name (`1080-8GB`) is their memory."""
    gpus: list[Gpu] = []
    seen: Counter[str] = Counter()
    for key, count in counts.items():
        declared = str(key)  # YAML reads 1080 as a number.
        gpu_type, size_gb = type_of(declared), _parse(declared).size_gb
        vendor: Literal["nvidia", "amd"] = "amd" if re.match(_AMD_TYPE, gpu_type) else "nvidia"
        memory_mib = size_gb * 1024 if size_gb and not is_mig_slice(gpu_type) else None
        for _ in range(count):
            gpus.append(Gpu(f"declared-{len(gpus)}", gpu_type, str(seen[vendor]), vendor, declared, memory_mib))
            seen[vendor] += 1
    return tuple(gpus)


@lru_cache(maxsize=4096)
def _parse(name: str) -> _Name:
    """Most names are a bare model, which spares a command from compiling all the other patterns."""
    if plain := re.fullmatch(_PLAIN_NAME, name):
        return _Name(plain[1], plain[1].removeprefix("RTX"), int(plain[2]) if plain[2] else None, "")
    return _parse_any(name)


def _parse_any(name: str) -> _Name:
    text = _product_name(name).upper().strip()
    mig_profile = ""
    if found := re.search(_MIG_PROFILE, text):
        # "+me" adds media engines and "-me" removes them, so the two must stay apart.
        mig_profile = found[1].lower().replace("+", ".")
        text = text[: found.start()]
    text = " ".join(re.findall(r"[A-Z0-9]+", re.sub(r"\(.*?\)", " ", text)))
    # Max-Q marks a laptop part, except on the workstation GPUs that borrow the term.
    laptop = re.search(_LAPTOP, text) or (re.search(r"MAX ?Q", text) and "PRO" not in text)
    ada = re.search(_ADA, text)
    text = re.sub(_LAPTOP, " ", re.sub(_ADA, " ", text))
    text = text.replace("PRO SERVER ", "PRO ")  # EC2 puts the edition before the model: "RTX PRO Server 6000".
    text = re.sub(_SHORT_EDITION, r"\1", text)

    brands = set()
    while found := re.match(_BRAND, text):
        brands.add(found[1])
        text = text[found.end() :]
    text = re.sub(r"^([A-Z]{1,2}) (?=\d)", r"\1", text)
    text = re.sub(_FORM_FACTOR, r" \1 ", re.sub(_SIZE_WITHOUT_SPACE, r"\1 \2", text))
    size = re.search(_SIZE, text)
    words = re.split(_AFTER_MODEL, text, maxsplit=1)[0].split()
    suffixes = ["Ada"] * bool(ada) + ["Laptop"] * bool(laptop)
    shown = "-".join(filter(None, [_series(words, brands, bool(ada)) + _join(words), *suffixes]))
    return _Name(shown, "".join(words + suffixes).upper(), int(size[1]) if size else None, mig_profile)


def _product_name(name: str) -> str:
    """Returns the first product in lspci's `Chip [Product / Other product] [10de:1b80]`."""
    name = re.sub(r"\[(?:[0-9a-fA-F]{4}:[0-9a-fA-F]{4}|AMD(?:/ATI)?)\]", "", name)
    if bracketed := re.findall(r"\[(.+?)\]", name):
        name = bracketed[-1]
    products = name.split("/")
    # The PCI database lists a code name first for some GPUs: "L6000 / RTX 6000 Ada Generation".
    return next((product for product in products if "RTX" in product), products[0])


def _series(words: list[str], brands: set[str], ada: bool) -> str:
    """Returns the prefix to keep where the model alone would be unclear: a 2080 is a GeForce, a 6000 is not."""
    model = "".join(words)
    if "RX" in brands:
        return "RX"
    if "RTX" in brands and re.match(r"PRO|\d+00(?!\d)" + r"|\d" * ada, model):
        return "RTX"
    if "RADEON" in brands and not re.match(r"[A-Z]+\d", model):
        return "Radeon"
    return ""


def _join(words: list[str]) -> str:
    if len(words) == 2 and words[0] == "DEVICE":
        return f"Device-{words[1].lower()}"
    if len(words) == 2 and re.search(r"\d", words[0]) and re.fullmatch(r"\d{1,3}[ABCEQ]?", words[1]):
        return "-".join(words)  # The second word is a vGPU profile (A10-24Q) or a board number.
    model = "".join(words)
    if model.isalpha() and not model.startswith(("TITAN", "VII")) and model not in _RAY_RESOURCES:
        return model.capitalize()
    return re.sub(r"(?<=\d)TI|(?<=TITAN)XP", lambda found: found[0].capitalize(), model)
