"""Each node's record of the cluster's containers, and the requests that deal with images."""

from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, json, structs

from sky.agent.containers import layers
from sky.agent.layout import NodeFolder
from sky.agent.rpc import Handlers
from sky.agent.workdir import disk
from sky.common.atomic import write_private
from sky.model.errors import SkyError
from sky.model.images import JobContainer
from sky.protocol.messages import (
    ContainerFound,
    FetchLayer,
    FindContainer,
    FindLayers,
    KeepContainer,
    NeedBlobs,
    PutLayer,
    Submit,
)


class ContainerRecord(Struct, frozen=True):
    by_image: dict[str, JobContainer] = {}  # Each key is an image's name, as tasks give it.
    default: JobContainer | None = None  # The last launch with an image used this container.


def image_handlers(node: NodeFolder) -> Handlers:
    def find_container(request: FindContainer, _: object) -> ContainerFound:
        return ContainerFound(_read(node).by_image.get(request.name))

    def find_layers(request: FindLayers, _: object) -> NeedBlobs:
        return NeedBlobs(tuple(digest for digest in request.digests if not layers.has_layer(node.root, digest)))

    return {
        FindContainer: find_container,
        KeepContainer: lambda request, _: _keep(node, request),
        FindLayers: find_layers,
        PutLayer: lambda request, wire: layers.receive_layer(node.root, request, wire),
        FetchLayer: lambda request, wire: layers.fetch_layer(node.root, request, wire),
    }


def default_container(node: NodeFolder) -> JobContainer | None:
    return _read(node).default


def with_default_container(node: NodeFolder, request: Submit) -> Submit:
    """A job that names no image runs in the cluster's container, where `setup` ran."""
    spec = request.spec
    if spec.leaves_container == "for good" and default_container(node):
        _change(node, lambda record: structs.replace(record, default=None))
    # A managed job brings all that it needs, and a rerun repeats what its job had.
    if spec.container or spec.leaves_container or spec.is_controller or spec.takes_notice or spec.rerun_of is not None:
        return request
    default = default_container(node)
    return structs.replace(request, spec=structs.replace(spec, container=default)) if default else request


def record_use(node: NodeFolder, container: JobContainer) -> None:
    """A worker needs a record of its own, by which `sky clean` knows whose layers it holds."""
    if _read(node).by_image.get(container.image.name) != container:
        with suppress(SkyError):  # A job can run without it.
            _keep(node, KeepContainer(container, is_default=False))


def _read(node: NodeFolder) -> ContainerRecord:
    try:
        return json.decode(disk.read(_path(node)), type=ContainerRecord)
    except FileNotFoundError:
        return ContainerRecord()


def _keep(node: NodeFolder, request: KeepContainer) -> None:
    def kept(record: ContainerRecord) -> ContainerRecord:
        default = request.container if request.is_default else record.default
        return ContainerRecord(record.by_image | {request.container.image.name: request.container}, default)

    _change(node, kept)


def _change(node: NodeFolder, change: Callable[[ContainerRecord], ContainerRecord]) -> None:
    with disk.explained("record the cluster's image"), disk.Lock(f"{_path(node)}.lock").held():
        write_private(_path(node), json.encode(change(_read(node))))


def _path(node: NodeFolder) -> str:
    return f"{node.path}/containers.json"
