"""Hosts made from Linux namespaces, each with a real sshd. See docs/internals/testing.md."""

from tests.bed.bed import Bed, BedUnavailableError
from tests.bed.client import Client
from tests.bed.gpus import Gpu, GpuProcess
from tests.bed.host import OTHER_USER, USER, CommandFailedError, Host, Process
from tests.bed.waiting import wait_for

__all__ = [
    "OTHER_USER",
    "USER",
    "Bed",
    "BedUnavailableError",
    "Client",
    "CommandFailedError",
    "Gpu",
    "GpuProcess",
    "Host",
    "Process",
    "wait_for",
]
