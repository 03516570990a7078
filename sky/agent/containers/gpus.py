"""Finds the host's GPU driver, and the devices that a rank's container gets."""

import glob
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sky.model.gpus import Gpu

# These come with the driver. The CUDA toolkit's libraries, such as libcudart, must stay the image's own.
_DRIVER_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvoptix|dxcore|nvidia-(?!container|gtk)[\w-]+|(EGL|GLX|GLESv\w+)_nvidia)\.so[.\d]*"
)
_DRIVER_PROGRAMS = ("nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")
_DRIVER_FOLDERS = ("/usr/local/nvidia/lib64", "/usr/lib/wsl/lib")
_PROGRAM_FOLDERS = ("/usr/local/nvidia/bin", "/usr/lib/wsl/lib", "/usr/bin")
_NVIDIA_GPUS = "/proc/driver/nvidia/gpus/*/information"
_NVIDIA_DEVICES = ("nvidia*", "nvidia-caps*/*", "gdrdrv", "dxg")
_OTHER_DEVICES = ("infiniband/*", "cxi*", "fuse", "net/tun")
_GRAPHICS_DEVICES = ("kfd", "dri/*")


class Driver(NamedTuple):
    """Each maps a name by which a job asks for a file to that file's real path on the host."""

    libraries: dict[str, str]
    programs: dict[str, str]


class GpuAccess(NamedTuple):
    devices: tuple[str, ...]
    variables: dict[bytes, bytes]


def find_driver(variables: dict[bytes, bytes]) -> Driver:
    """Finds the GPU driver where the host's own jobs, which have these variables, would find it."""
    folders = [*_folders(variables, b"LD_LIBRARY_PATH"), *_cached_folders(), *_DRIVER_FOLDERS]
    # A toolkit's `stubs` and `compat` folders hold a libcuda that is not the running driver's.
    folders = [folder for folder in folders if not re.search(r"/(stubs|compat)\b", folder)]
    libraries: dict[str, str] = {}
    for folder in dict.fromkeys(folders):
        with suppress(OSError):
            for name in filter(_DRIVER_LIBRARY.fullmatch, os.listdir(folder)):
                if os.path.isfile(path := f"{folder}/{name}") and _is_64_bit(path):
                    libraries.setdefault(name, os.path.realpath(path))
    if "libcuda.so.1" in libraries:
        libraries.setdefault("libcuda.so", libraries["libcuda.so.1"])  # Compilers such as Triton link by this name.
    programs: dict[str, str] = {}
    for folder in (*_folders(variables, b"PATH"), *_PROGRAM_FOLDERS):
        for name in _DRIVER_PROGRAMS:
            if os.access(f"{folder}/{name}", os.X_OK):
                programs.setdefault(name, os.path.realpath(f"{folder}/{name}"))
    return Driver(libraries, programs)


def _folders(variables: dict[bytes, bytes], name: bytes) -> list[str]:
    return [folder for folder in os.fsdecode(variables.get(name, b"")).split(":") if folder.startswith("/")]


def _cached_folders() -> list[str]:
    with suppress(OSError):
        listing = os.fsdecode(subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True).stdout)
        paths = re.findall(r"=> (/.*)", listing)
        return [os.path.dirname(path) for path in paths if _DRIVER_LIBRARY.fullmatch(os.path.basename(path))]
    return []


def _is_64_bit(library: str) -> bool:
    with open(library, "rb") as file:
        return file.read(5) == b"\x7fELF\x02"


def gpu_access(gpus: Sequence[Gpu], *, is_setup: bool) -> GpuAccess:
    """Setup gets every GPU's device. A job gets only its own, as far as the driver says which device is which GPU."""
    devices = _devices(_OTHER_DEVICES)
    if not gpus and not is_setup:
        return GpuAccess(tuple(devices), {})
    _make_nvidia_devices()
    nvidia, minors = _devices(_NVIDIA_DEVICES), _minors()
    if is_setup or not all(gpu.id in minors for gpu in gpus):
        return GpuAccess((*devices, *nvidia, *_devices(_GRAPHICS_DEVICES)), {})
    own = {f"/dev/nvidia{minors[gpu.id]}" for gpu in gpus}
    devices += [path for path in nvidia if path in own or not re.fullmatch(r"/dev/nvidia\d+", path)]
    # CUDA numbers only the GPUs that it can open, so the host's indexes would name the wrong ones.
    return GpuAccess(tuple(devices), {b"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in gpus).encode()})


def _devices(patterns: Sequence[str]) -> list[str]:
    found = (path for pattern in patterns for path in sorted(glob.glob(f"/dev/{pattern}")))
    return [path for path in found if not os.path.isdir(path)]


def _minors() -> dict[str, int]:
    minors = {}
    for path in glob.glob(_NVIDIA_GPUS):
        with suppress(OSError), open(path) as file:
            fields = {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
            if "GPU UUID" in fields and fields.get("Device Minor", "").isdecimal():
                minors[fields["GPU UUID"]] = int(fields["Device Minor"])
    return minors


def _make_nvidia_devices() -> None:
    """CUDA would run this setuid program on first use, which cannot work in a container."""
    if glob.glob(_NVIDIA_GPUS) and not os.path.exists("/dev/nvidia-uvm"):
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["nvidia-modprobe", "-u", "-c=0"], capture_output=True, timeout=30)
