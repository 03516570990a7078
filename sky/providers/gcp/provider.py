"""Rents nodes from Compute Engine. A plan must not load the SDK, so each method that needs it imports its module."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from sky.model.cluster import Cluster, Machine, Offer
from sky.model.errors import SkyError
from sky.providers.cloud.provider import Cloud, CloudModules, machine_of, wants_fast_network
from sky.providers.gcp import config, hardware
from sky.providers.gcp.ledger import GcpLedger

if TYPE_CHECKING:
    from sky.providers.gcp import catalog, check, instances

    _MODULES: CloudModules = (config, catalog, check, instances)

_NEEDS_SERVICE_ACCOUNT = (
    "A GCP node can delete itself only through a service account. Set gcp.service_account in config.yaml to one "
    "that may delete sky's instances (see docs/reference/gcp.md)"
)


class GcpProvider(Cloud):
    name = "gcp"
    bucket_store = "gcs"
    template = "gcp-ray.yml.j2"
    identity_key = "service_account"
    nodes_can_choose_to_stop = True

    def region_of(self, zone: str) -> str:
        return zone.rpartition("-")[0]

    def is_burstable(self, machine: Machine) -> bool:
        return machine.instance_type in hardware.SHARED_CORES

    def markets(self, machine: Machine) -> tuple[str, ...]:
        return hardware.markets(machine.instance_type)

    def variants(self, machine: Machine) -> Iterable[Machine]:
        return hardware.variants(machine)

    def network_advice(self, offer: Offer) -> str | None:
        advice = "sky sets up neither GPUDirect nor RDMA on GCP."
        if wants_fast_network(offer) or not hardware.takes_compact_placement(machine_of(offer)):
            return advice
        return f"{advice} For gVNIC and compact placement, set `network_tier: best`."

    def why_cannot(self, offer: Offer, ending: Literal["stop", "autostop", "autodown"]) -> str | None:
        if ending == "autodown":
            return None if config.read_config().service_account else f"{_NEEDS_SERVICE_ACCOUNT}, or leave out --down."
        if offer.request.use_spot:
            return (
                "GCP deletes a spot node, with its disk, when it reclaims it, so a spot cluster cannot be stopped. "
                "Use `sky down` or --down, or launch with --no-use-spot."
            )
        return None

    def why_cannot_end_itself(self, cluster: Cluster) -> str | None:
        if GcpLedger(cluster).state.deletes_itself:
            return None
        return (
            f"Cluster {cluster.name} was created without a service account. {_NEEDS_SERVICE_ACCOUNT}, "
            "and launch a new cluster; or leave out --down."
        )

    def prepare_autostop(self, cluster: Cluster) -> None:
        if cluster.autostop and cluster.autostop.down and (why := self.why_cannot_end_itself(cluster)):
            raise SkyError(why)

    def account(self) -> str:
        from sky.providers.gcp.api import project

        return project()
