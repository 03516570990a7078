"""Asks GCP what the project may do: its permissions, quotas and reservations. It creates nothing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from sky.model.cluster import Offer
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.model.resources import Infra
from sky.providers.base import Diagnosis
from sky.providers.cloud.provider import Reservation, machine_of, region_of
from sky.providers.gcp import api, hardware
from sky.providers.gcp.config import GcpConfig, read_config

Limits = dict[str, float]  # The key is a quota's metric.

_ALL_GPUS = "GPUS_ALL_REGIONS"
_MORE_QUOTA = "Ask for more under IAM & Admin, Quotas."
_GRANT = "Grant the role that docs/reference/gcp.md describes."
_TO_RELEASE = ("compute.instances.delete", "compute.instances.get", "compute.zoneOperations.get")
_FOR_NODES = {
    "acceleratorTypes": "list",
    "disks": "create setLabels",
    "instances": "create delete get list setLabels setMetadata setTags start stop",
    "machineTypes": "list",
    "zoneOperations": "get list",
}
_FOR_FIREWALL = {"firewalls": "create delete list", "globalOperations": "get list", "networks": "updatePolicy"}


def needed_permissions(config: GcpConfig) -> list[str]:
    """Returns the permissions needed in the cluster's project. A shared network's are granted in its own project."""
    needs = list(_FOR_NODES.items())
    if "projects/" not in config.network:
        needs.append(("subnetworks", "use" if config.use_internal_ips else "use useExternalIp"))
        needs.extend(_FOR_FIREWALL.items() if config.manage_firewall else ())
    if config.service_account:
        needs.append(("instances", "setServiceAccount"))
    return sorted(f"compute.{kind}.{verb}" for kind, verbs in needs for verb in verbs.split())


def check(infra: Infra, reporter: Reporter) -> list[Diagnosis]:
    reporter.step("Checking GCP")
    try:
        api.credentials()
        return list(_diagnoses(read_config(), api.project()))
    except SkyError as error:
        return [Diagnosis("gcp", "access", "error", str(error))]


def _diagnoses(config: GcpConfig, project: str) -> Iterator[Diagnosis]:
    path = f"compute/v1/projects/{project}/aggregated/acceleratorTypes"
    api.call_json(f"use Compute Engine in {project}", "GET", "compute", path, params={"maxResults": 1})
    try:
        missing = _missing_permissions(project, needed_permissions(config))
    except SkyError as error:
        yield Diagnosis("gcp", "permissions", "warning", f"Not tested. {error}")
    else:
        if missing:
            text = f"The project {project} does not grant {', '.join(missing)}."
            yield Diagnosis("gcp", "permissions", "error", text, _GRANT)
            return
    yield Diagnosis("gcp", "access", "ok", f"project {project}")
    try:
        api.price_page(1)
    except SkyError as error:
        remedy = "Run `gcloud services enable cloudbilling.googleapis.com`, or import prices with `sky catalog update`."
        yield Diagnosis("gcp", "prices", "warning", f"Prices will be unknown. {error}", remedy)
    try:
        if _global_limits(project).get(_ALL_GPUS) == 0:
            yield Diagnosis(
                "gcp", "quotas", "warning", f"The quota {_ALL_GPUS} is 0, so no GPU can be had.", _MORE_QUOTA
            )
    except SkyError as error:
        yield Diagnosis("gcp", "quotas", "warning", f"Quotas will not be checked before a launch. {error}")


def _missing_permissions(project: str, needed: list[str]) -> list[str]:
    path = f"v1/projects/{project}:testIamPermissions"
    granted = api.call_json("test permissions", "POST", "cloudresourcemanager", path, json={"permissions": needed})
    return [name for name in needed if name not in granted.get("permissions", ())]


def account_refusals(offers: Sequence[Offer]) -> list[str | None]:
    project = api.project()
    with suppress(SkyError):
        # Any other missing permission fails the create, before anything is billed.
        missing = _missing_permissions(project, ["compute.instances.create", *_TO_RELEASE])
        if missing and "compute.instances.create" not in missing:
            return [f"the nodes could not be deleted again without {', '.join(missing)}. {_GRANT}"] * len(offers)
    overall: Limits = {}
    regional: dict[str, Limits] = {}
    with suppress(SkyError):
        overall = _global_limits(project)
    with suppress(SkyError):
        pages = api.pages("read quotas", f"projects/{project}/regions")
        regional = {region["name"]: _limits_in(region) for page in pages for region in page.get("items", ())}
    return [_quota_refusal(offer, overall | regional.get(region_of(offer), {})) for offer in offers]


def _global_limits(project: str) -> Limits:
    return _limits_in(api.call_json("read quotas", "GET", "compute", f"compute/v1/projects/{project}"))


def _limits_in(resource: dict[str, Any]) -> Limits:
    return {quota["metric"]: quota["limit"] for quota in resource.get("quotas", ()) if quota.get("limit", -1) >= 0}


def _quota_refusal(offer: Offer, limits: Limits) -> str | None:
    """The newest GPUs and series have quotas that Compute Engine's API does not show, so only a create tests those."""
    machine, series = machine_of(offer), hardware.series_of(machine_of(offer).instance_type)
    needs: list[tuple[str, str, float]] = []  # Each has a metric, the metric for spot, and what one node uses.
    if machine.gpu:
        metric = f"NVIDIA_{machine.gpu.replace('-', '_')}_GPUS"
        needs += [(_ALL_GPUS, _ALL_GPUS, machine.gpu_count), (metric, f"PREEMPTIBLE_{metric}", machine.gpu_count)]
    if series == "n1" or not machine.gpu:
        metric = "CPUS" if series in ("n1", "e2") else f"{series.upper()}_CPUS"
        needs.append((metric, "PREEMPTIBLE_CPUS", hardware.SHARED_CORES.get(machine.instance_type, machine.cpus)))
    for usual, for_spot, each in () if offer.reservation else needs:
        # Spot machines use the usual quota until the project is granted one for them.
        metric = for_spot if offer.request.use_spot and limits.get(for_spot) else usual
        if metric in limits and limits[metric] < (needed := each * len(offer.nodes)):
            return f"the quota {metric} is {limits[metric]:g}, and this needs {needed:g}. {_MORE_QUOTA}"
    return None


def reservations(regions: Sequence[str]) -> list[Reservation]:
    """A name in config.yaml is NAME, or projects/PROJECT/reservations/NAME for a reservation of another project."""
    found = []
    for name in read_config().specific_reservations:
        project = name.split("/")[1] if name.startswith("projects/") else api.project()
        for zone, each in api.across_zones(project, "reservations", f'name = "{name.rpartition("/")[2]}"', set()):
            if each["status"] == "READY" and "specificReservation" in each:
                found.append(_as_reservation(name, zone, each))
    return found


def _as_reservation(name: str, zone: str, described: dict[str, Any]) -> Reservation:
    held = described["specificReservation"]
    properties = held.get("instanceProperties", {})
    instance_type = properties.get("machineType", "")
    attached = None
    if hardware.series_of(instance_type) == "n1":
        gpus = properties.get("guestAccelerators", ())
        attached = next(((hardware.gpu_of(one["acceleratorType"]), one["acceleratorCount"]) for one in gpus), ("", 0))
    policy = next(iter(described.get("resourcePolicies", {}).values()), "")
    return Reservation(
        id=name,
        zone=zone,
        instance_type=instance_type,
        free=int(held["count"]) - int(held.get("inUseCount", 0)),
        details={
            "is_reservation_bound": described.get("deploymentType") == "DENSE",
            "placement_policy": policy.rpartition("/")[2],
        },
        attached_gpus=attached,
    )
