"""The provider of any batch scheduler. A subclass only sets `dialect`."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec
from msgspec import structs

from sky.model.cluster import Cluster, Host, Offer
from sky.model.errors import InvalidInputError, SkyError
from sky.model.gpu_names import type_of
from sky.model.reporter import Reporter
from sky.model.resources import Infra, Resources
from sky.model.task import Task
from sky.providers.base import Diagnosis, GpuListing, ObservedState, OfferRequest, Offers
from sky.providers.batch.adapt import gpu_type_of
from sky.providers.batch.allocation import Allocation, script_of
from sky.providers.batch.config import SiteSettings, read_task_settings
from sky.providers.batch.dialect import Dialect, LoginShell, NoAnswerError, SiteFacts
from sky.providers.batch.interface import Site, SubmissionRefusedError
from sky.providers.batch.offers import (
    UNTYPED,
    adapted_offer,
    check_parts,
    details_of,
    offer_for,
    renewed_offer,
    sites_named,
    with_grant,
)
from sky.remote.render import RayConfig
from sky.state.cache import CacheFile
from sky.state.lookup import cluster_by_id
from sky.transport.connect import transport_to

_PRINT_MISSING = 'for program; do command -v "$program" > /dev/null || echo "$program"; done'


class BatchSite(Site):
    dialect: ClassVar[Dialect]

    def is_set_up(self) -> bool:
        return bool(sites_named(self.dialect, None))

    def require_place(self, infra: Infra) -> None:
        offer_for(self.dialect, Task(), Resources(infra=infra))

    def offers(self, offer_request: OfferRequest, reporter: Reporter) -> Offers:
        found = [offer_for(self.dialect, offer_request.task, resources) for resources in offer_request.alternatives]
        offers = [one for one in found if isinstance(one, Offer)]
        if offer_request.dryrun:
            offers = [_as_last_seen(self.dialect, offer) for offer in offers]
        return Offers(offers, [one for one in found if isinstance(one, str)])

    def adapt(self, offer: Offer, reporter: Reporter) -> Offer:
        if (shell := _shell_of(offer)) is None:
            return offer
        reporter.step(f"Asking {offer.infra} what it has")
        try:
            facts = _ask_site(self.dialect, shell)
        except NoAnswerError as error:
            known = _last_facts(self.dialect, shell).load()
            reporter.warn(f"{error} The request goes by {'its last answer' if known else 'your settings alone'}.")
            facts = known or SiteFacts()
        return adapted_offer(offer, facts)

    def cpu_types(self, offer: Offer) -> Sequence[str]:
        return details_of(offer).cpu_types

    def objections(self, task: Task) -> list[str]:
        dialect = self.dialect
        try:
            dialect.read_options(read_task_settings(task.config, dialect.name, dialect.settings_type))
            for resources in task.resources:
                if resources.infra and resources.infra.provider == dialect.name:
                    check_parts(resources.infra)
        except InvalidInputError as error:
            return [str(error)]
        return []

    def renew(self, cluster: Cluster, task: Task | None, reporter: Reporter) -> Offer:
        if details_of(cluster.offer).request.borrowed_job is None:
            return (
                _as_last_seen(self.dialect, renewed_offer(self.dialect, cluster.offer, task)) if task else cluster.offer
            )
        if grant := self.dialect.grant_in(os.environ):
            return with_grant(cluster.offer, grant)
        raise SkyError(
            f"Cluster {cluster.name} ran in an allocation that you made yourself, and this shell is in none. "
            f"Start it from inside one, or run `sky down {cluster.name}` and launch again."
        )

    def template_values(self, cluster: Cluster) -> dict[str, Any]:
        return {}

    def create(self, cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> Sequence[Host]:
        return [details_of(cluster.offer).host]

    def batch_script(self, cluster: Cluster) -> str:
        return script_of(self.dialect, cluster)

    def submit(self, cluster: Cluster, reporter: Reporter) -> None:
        self._allocation(cluster).submit(reporter)

    def inspect(self, cluster: Cluster) -> ObservedState:
        return self._allocation(cluster).observe()

    def stop(self, cluster: Cluster, reporter: Reporter) -> None:
        self._allocation(cluster).cancel(reporter)

    def release(self, cluster: Cluster, reporter: Reporter) -> None:
        self.stop(cluster, reporter)

    def discover_in(self, infra: Infra, reporter: Reporter) -> list[Cluster]:
        from sky.providers.batch.discovery import find_clusters  # `sky status` needs none of the runtime code.

        sites = sites_named(self.dialect, infra.part(0)) or {"allocation": SiteSettings()}
        found = [one for name, site in sites.items() for one in find_clusters(self.dialect, name, site.host)]
        return list({cluster.id: cluster for cluster in found}.values())

    def namesakes(self, offer: Offer, name: str, reporter: Reporter) -> list[Cluster]:
        from sky.providers.batch.discovery import find_clusters

        return find_clusters(self.dialect, offer.infra.split("/")[1], details_of(offer).host, name)

    def check(self, infra: Infra, reporter: Reporter) -> list[Diagnosis]:
        lines = []
        for name, site in sites_named(self.dialect, infra.part(0)).items():
            reporter.step(f"Checking {self.dialect.name}/{name}")
            lines += _check_site(self.dialect, name, site, infra.part(1))
        if not lines:
            remedy = f"Add `{self.dialect.name}: {{NAME: {{login: USER@HOST}}}}`."
            return [Diagnosis(self.dialect.name, "config.yaml", "off", "No site is set up.", remedy)]
        return lines

    def list_gpus(self, infra: Infra, reporter: Reporter) -> list[GpuListing]:
        listings = []
        for name, site in sites_named(self.dialect, infra.part(0)).items():
            reporter.step(f"Asking {self.dialect.name}/{name}")
            try:
                listings += _site_gpus(self.dialect, name, site, infra.part(1))
            except SkyError as error:
                reporter.warn(f"{self.dialect.name}/{name}: {error}")
        return listings

    def _allocation(self, cluster: Cluster) -> Allocation:
        # The caller's copy may be from before a submission.
        return Allocation(self.dialect, cluster_by_id(cluster.id))


def _shell_of(offer: Offer) -> LoginShell | None:
    """Returns the shell in which to ask the offer's site, or None for a borrowed allocation, which needs none."""
    details = details_of(offer)
    asked = details.asked or details.request
    return None if details.request.borrowed_job else LoginShell(details.host.login, asked.site_cluster)


def _last_facts(dialect: Dialect, shell: LoginShell) -> CacheFile[SiteFacts]:
    return CacheFile("sites", msgspec.json.encode((dialect.name, shell.login, shell.site_cluster)), SiteFacts)


def _ask_site(dialect: Dialect, shell: LoginShell) -> SiteFacts:
    facts = dialect.describe_site(shell)
    _last_facts(dialect, shell).save(facts)
    return facts


def _as_last_seen(dialect: Dialect, offer: Offer) -> Offer:
    """A dry run contacts nothing, so it adapts the offer to what the site said last time."""
    if (shell := _shell_of(offer)) is None:
        return offer
    ask = f"`sky check {dialect.name}` asks it"
    warning = f"The site has not been asked what it has, so a launch may spell this request differently. {ask}."
    if facts := _last_facts(dialect, shell).load():
        try:
            return adapted_offer(offer, facts)
        except SubmissionRefusedError as refusal:
            warning = f"{refusal} That goes by its last answer; {ask} again."
    return structs.replace(offer, warnings=(*offer.warnings, warning))


def _check_site(dialect: Dialect, name: str, site: SiteSettings, queue: str | None) -> list[Diagnosis]:
    from sky.remote.runtime.survey import findings, survey  # `sky status` and a dry run need none of the runtime code.

    infra = f"{dialect.name}/{name}"
    subject = str(site.host)
    try:
        settings = dialect.read_options(site.defaults)
        shell, queue = LoginShell(site.host.login, settings.clusters), queue or settings.queue
        if missing := shell.run(["bash", "-c", _PRINT_MISSING, "bash", *dialect.programs]).stdout.split():
            remedy = f"Set `login` to a login node of the site, or have your profile put {dialect.title} on PATH."
            return [Diagnosis(infra, subject, "error", f"A login shell finds no {', '.join(missing)}.", remedy)]
        queues = [one.name for one in _ask_site(dialect, shell).queues]
        facts = survey(transport_to(site.host.login), site.host.root, site.host.python)
    except SkyError as error:
        return [Diagnosis(infra, subject, "error", str(error))]
    lines = [Diagnosis(infra, subject, "ok", f"{dialect.title} answers, and offers {', '.join(queues) or 'no queue'}")]
    if unknown := [one for one in (queue or "").split(",") if one and one not in queues]:
        remedy = f"Choose one of: {', '.join(queues)}."
        lines.append(Diagnosis(infra, subject, "error", f"The site does not offer {', '.join(unknown)}.", remedy))
    # Warnings are about running jobs on a host, and none run on a login node.
    errors = (found for found in findings(facts) if found.level == "error")
    return lines + [Diagnosis(infra, subject, "error", found.text, found.remedy) for found in errors]


def _site_gpus(dialect: Dialect, name: str, site: SiteSettings, queue: str | None) -> list[GpuListing]:
    ours = {theirs: type_of(our) for our, theirs in site.defaults.gpu_names.items() if theirs}
    shell = LoginShell(site.host.login, dialect.read_options(site.defaults).clusters)
    return [
        GpuListing(
            gpu=ours.get(group.model) or gpu_type_of(group.model) if group.model else UNTYPED,
            count=group.gpus,
            infra="/".join(filter(None, (dialect.name, name, group.queue))),
            machine=group.names,
            site_name=group.model,
        )
        for group in _ask_site(dialect, shell).nodes
        if group.gpus and (queue is None or group.queue in (None, queue))
    ]
