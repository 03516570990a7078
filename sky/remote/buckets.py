"""The client's side of buckets: it checks, makes and deletes them, moves files and prepares the hosts."""

import os
import re
from collections.abc import Mapping, Sequence

from msgspec import structs

from sky.common.rclone import Rclone, with_saved_settings
from sky.model.buckets import (
    MISSING,
    SCHEME_OF_STORE,
    Bucket,
    Location,
    endpoint_of,
    is_setting,
    locate,
    store_variables,
    why_no_address,
)
from sky.model.cluster import Cluster, Node
from sky.model.errors import InvalidInputError, SkyError
from sky.model.reporter import Meter, Reporter
from sky.model.task import BucketMount, Task
from sky.remote.parallel import do_each, try_each
from sky.remote.runtime.layer import Layer, deliver, digest, file_member
from sky.remote.runtime.rclone import is_recent, own_rclone, rclone_for
from sky.remote.runtime.survey import survey
from sky.state import storage
from sky.transport.connect import transport_to

_FLUSH_LIMIT = 24 * 3600
_CHECK_HOST = """
[ -c /dev/fuse ] || echo no-device
[ -r /dev/fuse ] && [ -w /dev/fuse ] || echo closed-device
command -v fusermount3 >/dev/null || command -v fusermount >/dev/null || echo no-helper
for program in "$1/runtimes/rclone-$(uname -m)"-*/rclone rclone; do "$program" version 2>/dev/null && break; done
"""
_WITHOUT_FUSE = {
    "no-device": "it has no /dev/fuse. Have FUSE enabled there (in a container, with --device /dev/fuse)",
    "closed-device": "you may not open /dev/fuse. Have its administrator run `chmod 666 /dev/fuse`",
    "no-helper": "it has no fusermount3. Have the fuse3 package installed there",
}
# The tables have a row for each cloud's store. The last is for any other that has S3's API.
_KEY_VARIABLES = {
    "s3": r"(AWS|RCLONE_S3)_ACCESS_KEY(_ID)?",
    "gs": r"RCLONE_GCS_(SERVICE_ACCOUNT_CREDENTIALS|(ACCESS_)?TOKEN)",
    "az": r"\w+_(KEY|SAS_TOKEN|SAS_URL|CONNECTION_STRING|CLIENT_SECRET)",
    None: r"\w+_ACCESS_KEY_ID",
}
# A mount with such a destination, or a variable with such a name, may lead to credentials.
_KEY_FILES = {
    "s3": r"\.aws\b|^(~|/home/[^/]+)/?$|^(AWS|RCLONE_S3)_\w+_(FILE|URI)$",
    "gs": r"gcloud\b|^(~|/home/[^/]+)(/\.config)?/?$|^GOOGLE_APPLICATION_CREDENTIALS$|^RCLONE_GCS_\w+_FILE$",
    "az": r"\.azure\b|^(~|/home/[^/]+)/?$|^(AZURE|RCLONE_AZUREBLOB)_\w+_(FILE|PATH)$",
    None: r"\.(aws|cloudflare)\b|^(~|/home/[^/]+)/?$|_SHARED_CREDENTIALS_FILE$",
}
_PASS_KEYS = {
    "s3": "pass --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY",
    "gs": "mount a key file and name it in GOOGLE_APPLICATION_CREDENTIALS",
    "az": "pass --secret AZURE_STORAGE_KEY",
    None: "pass --secret {0}_ACCESS_KEY_ID --secret {0}_SECRET_ACCESS_KEY",
}
_DENIED = (
    r"(?i)(status ?code:|Error) 40[13]\b|AccessDenied|Forbidden|InvalidAccessKeyId|ExpiredToken"
    r"|Auth\w+Failed|NoAuthenticationInformation|PublicAccessNotPermitted"
)


def prepare_hosts(cluster: Cluster, reporter: Reporter, *, need_fuse: bool = False) -> None:
    """Sends rclone to each node that lacks a recent one."""
    do_each(lambda node: send_rclone(node, reporter, need_fuse=need_fuse), cluster.present_nodes)


def flush_hosts(cluster: Cluster) -> list[str]:
    """Waits until cached writes are in their buckets. Returns why a host that answers could not upload them."""
    return [result for result in try_each(_flush, cluster.nodes) if isinstance(result, str)]


def send_rclone(node: Node, reporter: Reporter, *, need_fuse: bool = False) -> None:
    transport, host = transport_to(node.login), str(node.login or "this machine")
    found = transport.run(["sh", "-c", _CHECK_HOST, "sky", node.root]).stdout.decode(errors="replace")
    for symptom, cause_and_remedy in _WITHOUT_FUSE.items():
        if need_fuse and symptom in found.split():
            raise SkyError(f"{host} cannot mount buckets: {cause_and_remedy}, or use `mode: COPY`.")
    if not is_recent(found):
        facts = survey(transport, node.root, None)
        program = rclone_for(facts.system, facts.machine, host)
        status = os.stat(program)
        name = f"rclone-{facts.machine}-{digest(status.st_size, status.st_mtime_ns)}"
        layer = Layer(name, "rclone", lambda _: [file_member("rclone", program)], ("./rclone", "version"))
        deliver(transport, facts, layer, reporter)


def _flush(node: Node) -> str | None:
    script = '[ ! -d "$2/buckets" ] || exec "$1" -I -m sky.agent.buckets flush "$2"'
    done = transport_to(node.login).run(["sh", "-c", script, "sky", node.python, node.folder], timeout=_FLUSH_LIMIT)
    return f"{node.login or 'this machine'} {done.stderr.strip()}." if done.exit_code != 0 else None


def download(url: str, folder: str) -> None:
    """Copies a bucket to a folder, with this machine's credentials. Nothing in `folder` is deleted."""
    location = locate(url)
    rclone = Rclone(own_rclone(), location, os.environ)
    rclone.run(f"copy {location} to {folder}", "copy", location.remote, os.path.abspath(folder))


def client_variables(location: Location, task_variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with which this machine uses a task's bucket."""
    variables, given = dict(os.environ), store_variables(task_variables, location.scheme)
    if endpoint_of(location, given) not in (None, endpoint_of(location, with_saved_settings(location, variables))):
        # The task uses another store than this machine does, and our keys are not for that one.
        ours = store_variables(variables, location.scheme)
        has_keys = any(re.fullmatch(_KEY_VARIABLES[_row(location)], name) for name in given)
        if has_keys or location.scheme in ("s3", "gs") or endpoint_of(location, variables):
            variables = {name: value for name, value in variables.items() if name not in ours}
        return variables | given
    # This machine may have a role or a login for S3 and Cloud Storage, which the task's variables would hide.
    return variables if location.scheme in ("s3", "gs") else variables | given


def fill(
    location: Location,
    sources: Sequence[str],
    task_variables: Mapping[str, str],
    cluster: Cluster | None = None,
    *,
    lifetime: storage.Lifetime = "persistent",
    reporter: Reporter | None = None,
) -> None:
    """Makes the bucket if it is missing. A lone folder's contents go to its top; other sources keep their names.

    A bucket for a cluster is recorded, for `sky storage`.
    """
    program, variables = own_rclone(), client_variables(location, task_variables)
    # A store that only the task or a bucket's own variable names is not the cloud's, and has other regions.
    if cluster and endpoint_of(location, variables) in (None, os.environ.get("AWS_ENDPOINT_URL")):
        variables = _placed_beside(cluster, location, variables, task_variables)
    maker = Rclone(program, location, variables, may_create=True)
    with storage.locked():  # Of two launches at once, only one may take the bucket for new.
        is_new = cluster is not None and _is_missing(maker)
        maker.run(f"make {location}", "mkdir", location.remote)
        if cluster:
            _record(location, variables, cluster, is_new=is_new, lifetime=lifetime)
    rclone = Rclone(program, location, variables)
    for source in sources:
        path, target, options = os.path.abspath(os.path.expanduser(source)), location.remote, []
        if os.path.isdir(path):
            options = ["--skip-links", "--exclude=.git/**"]
            target += f"/{os.path.basename(path)}" if len(sources) > 1 else ""
        with (reporter or Reporter()).showing(Meter(f"Sending {os.path.basename(path)} to", str(location))) as meter:
            rclone.copy(f"copy {source} to {location}", meter, *options, path, target)


def _is_missing(rclone: Rclone) -> bool:
    try:
        rclone.first_object()
    except SkyError as error:
        return re.search(MISSING, str(error)) is not None
    return False


def bucket_key(location: Location, variables: Mapping[str, str]) -> str:
    """Returns what tells a bucket's record from all others. Two stores may each have a bucket of one name."""
    return f"{location} {endpoint_of(location, with_saved_settings(location, variables))}"


def _record(
    location: Location, variables: Mapping[str, str], cluster: Cluster, *, is_new: bool, lifetime: storage.Lifetime
) -> None:
    variables = with_saved_settings(location, variables)
    settings = {name: value for name, value in store_variables(variables, location.scheme).items() if is_setting(name)}
    if location.scheme == "az":  # A connection string holds the address, but the key too.
        settings["AZURE_STORAGE_SERVICE_ENDPOINT"] = str(endpoint_of(location, variables))
    new = storage.StorageRecord(
        key=bucket_key(location, variables), kind="bucket", name=location.bucket, place=str(location)
    )
    old = None if is_new else storage.find(new.key)
    # A bucket that any task has meant to keep is never deleted with a cluster.
    if not (is_new or (old and old.is_temporary)):
        lifetime = "persistent"
    is_ours = is_new or bool(old and old.is_ours)
    record = (old or new).used_by(cluster)
    storage.save(structs.replace(record, settings=settings, is_ours=is_ours, lifetime=lifetime))


def delete_bucket(record: storage.StorageRecord, task_variables: Mapping[str, str]) -> None:
    """Deletes the bucket and its objects, in the store that it was made in, whatever this machine uses by now."""
    location = locate(record.place)
    variables = client_variables(location, task_variables)
    if bucket_key(location, variables) != record.key:
        ours = store_variables(variables, location.scheme)
        variables = {name: value for name, value in variables.items() if not (name in ours and is_setting(name))}
    rclone = Rclone(own_rclone(), location, variables | record.settings)
    if not _is_missing(rclone):
        rclone.run(f"delete {location}", "purge", "--retries=1", location.remote)


def _row(location: Location) -> str | None:
    return location.scheme if location.scheme in _KEY_VARIABLES else None


def _placed_beside(
    cluster: Cluster, location: Location, variables: dict[str, str], task_variables: Mapping[str, str]
) -> dict[str, str]:
    """Adds the variables with which a new bucket is made in the cluster's region, where traffic to it is free."""
    if cluster.offer.machine is None:
        return variables
    region, place = cluster.offer.machine.region, (cluster.offer.provider, location.scheme)
    if place == ("aws", "s3"):
        named = task_variables.get("AWS_REGION") or task_variables.get("AWS_DEFAULT_REGION")
        return variables | {"AWS_REGION": named or region}
    if place == ("gcp", "gs"):
        return {"RCLONE_GCS_LOCATION": region, "CLOUDSDK_CORE_PROJECT": cluster.account or ""} | variables
    return variables


def why_nodes_cannot_use(task: Task, own_store: str, identity_setting: str | None, *, has_identity: bool) -> str | None:
    """Why a cloud's new nodes could not use one of the task's buckets, as far as this machine can tell.

    With `has_identity`, the nodes have credentials for `own_store`. `identity_setting` would give them those.
    """
    for bucket in task.bucket_mounts.values():
        location = location_of(bucket, own_store)
        given, row = store_variables(task.envs | task.secrets, location.scheme), _row(location)
        is_own_store = location.scheme == SCHEME_OF_STORE.get(own_store, own_store)
        has_keys = any(re.fullmatch(_KEY_VARIABLES[row], name) for name in given)
        # Credentials in a mounted file, or in the task's own image, cannot be tried from here.
        may_have_files = any(resources.image_id for resources in task.resources) or any(
            re.search(_KEY_FILES[row], name) for name in (*task.file_mounts, *given)
        )
        has_others = may_have_files or (has_identity and is_own_store)
        ways = [f"set {identity_setting} in config.yaml"] * bool(is_own_store and identity_setting) + [
            _PASS_KEYS[row].format(location.scheme.upper())
        ]
        remedy = ", or ".join(ways)
        lack = f"the nodes would have no credentials for {location}"
        if why := why_no_address(location, given):
            if not may_have_files:
                return f"{why}."
        elif bucket.source is None:
            if not (has_keys or has_others):
                return f"{lack}; {remedy}."
        elif cause := _why_unreadable(location, given, anonymous=not has_keys):
            is_denied = re.search(_DENIED, cause)
            if re.search(MISSING, cause) or (is_denied and has_keys and not has_others):
                return cause
            if is_denied and not has_others:
                return f"{lack}, which is not public; {remedy}."
            # A store that the task names may be within reach of the nodes alone.
            if not (has_keys or has_others or endpoint_of(location, given)):
                return f"{lack}; {remedy}. If it is public, this machine could not tell: {cause}"
    return None


def _why_unreadable(location: Location, given: Mapping[str, str], *, anonymous: bool) -> str | None:
    """Tries the bucket with the task's variables, and none of this machine's credentials."""
    try:
        program = own_rclone()
    except SkyError:
        return None  # The nodes may have an rclone of their own.
    ours = {*store_variables(os.environ, location.scheme), "HOME"}
    variables = {name: value for name, value in os.environ.items() if name not in ours} | {"HOME": os.devnull}
    variables |= given
    try:
        first = Rclone(program, location, variables, anonymous=anonymous).first_object()
        if first and anonymous and first != location.path.rpartition("/")[2]:
            # A bucket may show its listing, but not its objects. rclone takes an object that it is denied for a folder.
            one = structs.replace(location, path=f"{location.path}/{first}".lstrip("/"))
            if not Rclone(program, one, variables, anonymous=True).is_one_object(first.rpartition("/")[2]):
                return f"Cannot read {one}: AccessDenied."
    except SkyError as error:
        return str(error)
    return None


def check_buckets(task: Task) -> None:
    """Raises the errors that can be found before any machine is provisioned."""
    if faults := bucket_faults(task):
        raise InvalidInputError("\n".join(faults))
    if any(bucket.source is None for bucket in task.bucket_mounts.values()):
        own_rclone()


def bucket_faults(task: Task) -> list[str]:
    return [
        f"file_mounts: {destination}: {fault}."
        for destination, bucket in task.bucket_mounts.items()
        if (
            fault := _fault(bucket, task.envs | task.secrets | dict.fromkeys(task.unset, "?"))
            or _overlap(destination, task)
        )
    ]


def deliver_buckets(
    task: Task, cluster: Cluster, default_store: str, reporter: Reporter, *, is_managed: bool = False
) -> tuple[Bucket, ...]:
    locations = {place: location_of(bucket, default_store) for place, bucket in task.bucket_mounts.items()}
    if cluster.runs_release_1 and (new := [one for one in locations.values() if one.scheme not in ("s3", "gs")]):
        raise SkyError(cluster.upgrade_advice(f"cannot use {new[0]}"))
    reporter.step(f"Readying {cluster.name} for buckets")
    prepare_hosts(cluster, reporter, need_fuse=any(bucket.mode != "COPY" for bucket in task.bucket_mounts.values()))
    temporary: storage.Lifetime = "job" if is_managed else "cluster"
    delivered = []
    for destination, bucket in task.bucket_mounts.items():
        location, variables = locations[destination], task.envs | task.secrets
        if bucket.source is None:
            reporter.step(f"Filling {location}")
            fill(
                location,
                bucket.uploads,
                variables,
                cluster,
                lifetime="persistent" if bucket.persistent else temporary,
                reporter=reporter,
            )
        if not bucket.persistent:
            key = bucket_key(location, client_variables(location, variables))
            record = None if bucket.source else storage.find(key)
            if not (record and record.is_temporary):
                reporter.warn(f"{location} stays despite `persistent: false`: it was not made as a temporary one.")
        delivered.append(Bucket(os.fsencode(destination), str(location), bucket.mode))
    return tuple(delivered)


def location_of(bucket: BucketMount, default_store: str) -> Location:
    if bucket.source:
        return locate(bucket.source)
    store = bucket.store or default_store
    return Location(SCHEME_OF_STORE.get(store, store), bucket.name or "")


def _fault(bucket: BucketMount, variables: Mapping[str, str]) -> str | None:
    if bucket.store and not re.fullmatch(r"[a-z][a-z0-9]{0,30}", bucket.store):
        return f"{bucket.store!r} cannot name a store; choose s3, gcs, r2 or azure"
    try:
        location = location_of(bucket, "s3")
    except InvalidInputError as error:
        return str(error).removesuffix(".")
    if bucket.store and SCHEME_OF_STORE.get(bucket.store, bucket.store) != location.scheme:
        return f"{bucket.source} is not in the store {bucket.store}; remove `store`"
    if not bucket.source and not re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]", bucket.name or ""):
        return f"{bucket.name!r} cannot name a bucket; use 3 to 63 lower-case letters, digits, dots and hyphens"
    if location.scheme not in ("r2", "az") and (why := why_no_address(location, variables)):
        return f"{why} if it has S3's API, or choose s3, gcs, r2 or azure"
    # The hosts may know an R2 or Azure account by themselves, but this machine must make a named bucket.
    if not bucket.source:
        return why_no_address(location, with_saved_settings(location, client_variables(location, variables)))
    return None


def _overlap(destination: str, task: Task) -> str | None:
    if task.bucket_mounts[destination].mode != "COPY":
        for other in (*task.file_mounts, *task.bucket_mounts, *task.volumes):
            if other != destination and f"{os.path.normpath(other)}/".startswith(f"{os.path.normpath(destination)}/"):
                return f"{other} lies within this mounted bucket; give it another destination"
    return None
