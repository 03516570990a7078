"""The client's side of volumes that are folders on a pool's hosts or at a site."""

from msgspec import structs

from sky.model.cluster import Cluster
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.model.task import Volume
from sky.remote.parallel import do_each
from sky.state import storage
from sky.state.cache import Notices
from sky.transport.connect import transport_to

_DELETE_LIMIT = 3600
# Another client may have a cluster on the host, so the host's own records are asked. The arguments are ROOT and NAME.
_LIST_USERS = """
for cluster in "$1"/clusters/*; do
    [ -e "$cluster/volumes/named/$2" ] && [ ! -e "$cluster/ended" ] && echo "${cluster##*/}"
done
true
"""
_DELETE = """
volume=$1/volumes/$2
[ -L "$volume" ] && exec rm "$volume"
[ -e "$volume" ] || exit 0
find "$volume" -xdev -type d ! -perm -700 -exec chmod u+rwx {} ';'
rm -rf --one-file-system "$volume"
"""


def record_volumes(volumes: dict[str, Volume], cluster: Cluster, reporter: Reporter) -> None:
    """Records the named volumes for `sky storage`, and says once how a folder differs from a provider's volume."""
    if cluster.runs_release_1:
        raise SkyError(cluster.upgrade_advice("has no volumes"))
    place = "/".join(cluster.offer.infra.split("/")[:2])
    hosts = [storage.VolumeHost(node.login, node.root) for node in cluster.nodes]
    with storage.locked():
        for name in filter(None, (volume.name for volume in volumes.values())):
            key = f"volume {name} {place}"
            record = storage.find(key) or storage.StorageRecord(key=key, kind="volume", name=name, place=place)
            storage.save(structs.replace(record.used_by(cluster), hosts=tuple(dict.fromkeys((*record.hosts, *hosts)))))
    with Notices(cluster.id) as notices:
        if any(volume.size_gib or volume.config for volume in volumes.values()) and notices.is_new("volume size"):
            reporter.warn(f"A volume on {place} is a folder, so its size and config have no effect.")
        if len(set(hosts)) > 1 and notices.is_new("volume hosts"):
            reporter.note("Each host keeps its own files in a volume, unless the hosts share sky's `root` folder.")


def delete_volume(record: storage.StorageRecord) -> None:
    """Deletes nothing unless every host answers, and has no cluster that uses the volume."""

    def run(host: storage.VolumeHost, script: str) -> str:
        done = transport_to(host.login).run(["sh", "-c", script, "sky", host.root, record.name], timeout=_DELETE_LIMIT)
        if done.exit_code != 0:
            cause = done.stderr.strip().partition("\n")[0]
            raise SkyError(f"Cannot delete the volume {record.name} on {host.login or 'this machine'}: {cause}")
        return done.stdout.decode(errors="replace")

    if folders := set(" ".join(do_each(lambda host: run(host, _LIST_USERS), record.hosts)).split()):
        names = " ".join(sorted(folder.rpartition("-")[0] for folder in folders))
        raise SkyError(f"The volume {record.name} is in use on its hosts. `sky down {names}` frees it.")
    for host in record.hosts:  # Hosts that share the folder would trip over each other's deletions.
        run(host, _DELETE)
