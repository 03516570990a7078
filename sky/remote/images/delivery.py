"""Brings the layers that a cluster's head lacks to it. The head passes them on to the other nodes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sky.model.errors import HostUnreachableError, SkyError
from sky.model.images import ImageLayer
from sky.model.reporter import Meter, Reporter
from sky.model.units import size_in_words
from sky.protocol.messages import Done, FetchLayer, FindLayers, LayerProgress, NeedBlobs, PutLayer
from sky.protocol.wire import Wire, as_chunks
from sky.remote.images.registry import RegistryUnreachableError, Repository
from sky.remote.session import Session

_TRIES = 3  # A large download breaks now and then.
Progress = Callable[[int], None]


def deliver_layers(
    session: Session, repository: Repository, name: str, layers: Sequence[ImageLayer], reporter: Reporter
) -> None:
    """The head downloads each layer if it can. Otherwise the layer streams through this machine, and is not kept."""
    by_digest = {layer.digest: layer for layer in layers}
    missing = [by_digest[digest] for digest in session.call(FindLayers(tuple(by_digest)), NeedBlobs).digests]
    if not missing:
        return
    total, done = sum(layer.size for layer in missing), 0
    # A registry on this machine's loopback is not the one that the head would find at that address.
    head_downloads = not repository.is_on_this_machine
    with reporter.showing(Meter(f"Pulling {name} to", session.cluster.head_name, total)) as meter:
        for layer in missing:
            progress = partial(_report, meter, done)
            head_downloads = head_downloads and session.repeatable(partial(_fetch, repository, layer, progress))
            if not head_downloads:
                _stream(session, repository, layer, progress)
            done += layer.size
    route = "" if head_downloads else " through this machine"
    reporter.note(f"Pulled {len(missing)} of {len(by_digest)} layers of {name}{route} ({size_in_words(total)}).")


def _report(meter: Meter, earlier_layers: int, of_this_layer: int) -> None:
    """A layer's count starts again from zero if its download is repeated."""
    meter.done = earlier_layers + of_this_layer


def _fetch(repository: Repository, layer: ImageLayer, progress: Progress, wire: Wire) -> bool:
    if (download := repository.download_of(layer)) is None:
        return False
    wire.send(FetchLayer(layer, *download))
    try:
        while isinstance(reply := wire.expect(Done, LayerProgress), LayerProgress):
            progress(reply.size)
    except HostUnreachableError:
        raise
    except SkyError:
        return False
    return True


def _stream(session: Session, repository: Repository, layer: ImageLayer, progress: Progress) -> None:
    def blocks() -> Iterator[bytes]:
        size = 0
        for block in repository.read(layer):
            progress(size := size + len(block))
            yield block

    def put(wire: Wire) -> None:
        wire.send(PutLayer(layer))
        wire.send_all(as_chunks(blocks()))
        wire.expect(Done)

    for tries_left in reversed(range(_TRIES)):
        try:
            session.repeatable(put)
            return
        except SkyError as error:
            session.close()  # The head may still be waiting for the rest of the layer.
            if not (tries_left and isinstance(error, RegistryUnreachableError)):
                raise
