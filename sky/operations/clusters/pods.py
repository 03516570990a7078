"""The lifecycle of a cluster of pods. They come and go like a cloud's hosts, but are free and can be replaced."""

from msgspec import structs

from sky.model.cluster import Cluster
from sky.model.reporter import Reporter
from sky.model.resources import Resources
from sky.model.states import ClusterStatus
from sky.operations.clusters.cloud import CloudLifecycle
from sky.operations.clusters.lifecycle import Teardown, begin_teardown, change_cluster, drain_and_save_logs
from sky.providers.base import how_to_reach_pod_port
from sky.providers.registry import provider
from sky.remote.bootstrap import run_verb
from sky.remote.parallel import try_each
from sky.state.lookup import cluster_by_id


class PodLifecycle(CloudLifecycle):
    def provision(self, cluster: Cluster, reporter: Reporter) -> Cluster:
        from sky.operations.clusters import provision  # It is too heavy for `sky status`.

        ray_config, source = provision.prepare(cluster, reporter), provider(cluster.offer.provider)
        with source.guarding_launch(cluster):
            hosts = source.create(cluster, ray_config, reporter)
            if (created := cluster_by_id(cluster.id)).offer.nodes != cluster.offer.nodes:
                ray_config = provision.prepare(created, Reporter())  # Only the pods could tell which GPUs they got.
            return provision.start_on_hosts(created, hosts, ray_config, reporter)

    def open_ports(self, cluster: Cluster, asked: Resources, reporter: Reporter) -> Cluster:
        """Pods have no firewall of sky's, so the ports are only recorded."""
        request = cluster.offer.request
        if not (new := tuple(ports for ports in asked.ports if ports not in request.ports)):
            return cluster
        reporter.warn(how_to_reach_pod_port(cluster.name, new[0].ports[0]))
        request = structs.replace(request, ports=request.ports + new)
        return change_cluster(cluster, offer=structs.replace(cluster.offer, request=request))

    def has_hosts_to_replace(self, cluster: Cluster) -> bool:
        return provider(cluster.offer.provider).inspect(cluster).status != ClusterStatus.UP

    def teardown(self, cluster: Cluster, request: Teardown, reporter: Reporter) -> Cluster:
        folder = provider(cluster.offer.provider).lasting_folder(cluster)
        if request.is_stop or not (folder and cluster.has_been_up):
            return super().teardown(cluster, request, reporter)
        # A volume outlives the pods, so the nodes first remove their secrets from it, or all their files.
        is_tidy = bool(cluster.nodes) and not drain_and_save_logs(begin_teardown(cluster), request, reporter)
        if is_tidy:
            is_tidy = try_each(lambda node: run_verb(node, request.ending), cluster.nodes)[0] == b""
            cluster = change_cluster(cluster, nodes=())
        cluster = super().teardown(cluster, request, reporter)
        if request.ending != "delete":
            reporter.note(f"Its results stay in {folder}.")
        elif not is_tidy:
            reporter.warn(f"No pod of {cluster.name} could delete its files, so its results stay in {folder}.")
        return cluster
