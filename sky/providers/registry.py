"""The one place that names the providers. Each is loaded when it is first needed."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal, NamedTuple

from sky.model.errors import InvalidInputError

if TYPE_CHECKING:
    from sky.providers.base import Provider
    from sky.providers.ssh.editor import SshPoolEditor


class ProviderEntry(NamedTuple):
    class_name: str  # The class is in sky.providers.NAME.provider.
    # The user's own hardware is tried first, in the order below, then clouds by price. A site must be named.
    kind: Literal["own", "cloud", "site"]
    reads_task_config: bool = False  # A task's `config` may have a section for it, as it may for every site.
    must_be_enabled: bool = False  # Unless it is enabled, as every cloud must be, it is not set up.


PROVIDERS = {
    "ssh": ProviderEntry("SshProvider", "own"),
    "local": ProviderEntry("LocalProvider", "own"),
    "kubernetes": ProviderEntry("KubernetesProvider", "own", reads_task_config=True, must_be_enabled=True),
    "aws": ProviderEntry("AwsProvider", "cloud"),
    "gcp": ProviderEntry("GcpProvider", "cloud"),
    "runpod": ProviderEntry("RunpodProvider", "cloud"),
    "slurm": ProviderEntry("SlurmProvider", "site"),
    "lsf": ProviderEntry("LsfProvider", "site"),
}

FALLBACK = "local"  # This provider is used when no other is set up.


@cache
def provider(name: str) -> "Provider":
    if name not in PROVIDERS:
        raise InvalidInputError(
            f"sky has no provider {name!r}. Choose another with --infra: {', '.join(sorted(PROVIDERS))}."
        )
    found: Provider = getattr(import_module(f"sky.providers.{name}.provider"), PROVIDERS[name].class_name)()
    return found


def pool_editor() -> "SshPoolEditor":
    """What `sky hosts` works on."""
    from sky.providers.ssh.editor import SshPoolEditor

    return SshPoolEditor()
