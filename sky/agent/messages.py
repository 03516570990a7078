"""What the keepers and the dispatcher of one cluster say to each other. They always run the same version."""

from typing import Literal

from msgspec import Struct

from sky.agent.sharing import HostSharing, ShareRecord
from sky.model.cluster import Roster
from sky.model.demand import Capacity, Demand
from sky.model.errors import SkyError
from sky.model.gpus import Gpu
from sky.model.jobs import JobSpec, JobUsage, ShellContext, UsagePolicy
from sky.protocol.messages import GpuHolder, Reply, Request, Shutdown, UserShare
from sky.protocol.node_config import Endpoint

FAILED_GPU = "a fault, since the driver no longer shows it"  # This follows "held by" in a job's reason for waiting.


class RankId(Struct, frozen=True):
    job_id: int
    attempt: int
    rank: int

    def __str__(self) -> str:
        return f"{self.job_id}.{self.attempt}.{self.rank}"

    @staticmethod
    def parse(text: str) -> "RankId":
        return RankId(*map(int, text.split(".")))


class Rendezvous(Struct, frozen=True):
    """How the ranks of a job with a framework find and know each other."""

    secret: str
    port: int = 0  # Rank 0's keeper chooses this port on its own node.


class RankPlace(Struct, frozen=True):
    host_name: str
    gpus: tuple[Gpu, ...]


class Prepare(Request, tag="Prepare"):
    """Asks a keeper to claim GPUs and lay out files. Nothing runs until every rank of the gang is prepared."""

    rank: RankId
    spec: JobSpec
    gpus: tuple[str, ...]
    node_addresses: tuple[str, ...]
    task_id: str
    secrets: dict[bytes, bytes] = {}
    point: dict[str, str] = {}
    rendezvous: Rendezvous | None = None
    demand: Demand = Demand()
    shell: ShellContext | None = None
    follows_failure: bool = False  # The node has just refused the job's files, so it should test its disk.
    places: tuple[RankPlace, ...] = ()  # In an allocation, a job's ranks know where all of them are.
    setup_position: int | None = None  # A setup's rank is its node's id, which may not be its place among the nodes.

    keepers: tuple[Endpoint, ...] = ()  # A gang's ranks reach each other through these, which are in rank order.


class MustWaitError(SkyError):
    """This job cannot start on this node yet, though others may. The message becomes its reason for waiting."""


class Prepared(Reply, tag="Prepared"):
    """The rank is ready to start, unless `blocked`, `disk_problem` or `waits_for` says why it is not."""

    notes: tuple[str, ...] = ()
    blocked: dict[str, str] = {}  # Others hold these GPUs.
    disk_problem: str | None = None  # No job can start on this node.
    waits_for: str | None = None  # This job cannot start on this node yet.
    rendezvous_port: int = 0

    @property
    def is_ready(self) -> bool:
        return not (self.blocked or self.disk_problem or self.waits_for)


class StartRank(Request, tag="StartRank"):
    rank: RankId


class StopRank(Request, tag="StopRank"):
    rank: RankId


class WatchRank(Request, tag="WatchRank"):
    """The keeper sends RankProgress, RankUsage and the log's Chunks from `log_offset` on, and then RankEnded."""

    rank: RankId
    log_offset: int | None = None
    is_in_gang: bool = False  # It may then linger, which the others should hear of quickly.
    demand: Demand | None = None  # If this is set, the keeper samples what the rank uses.
    policy: UsagePolicy | None = None
    starts: bool = False  # The keeper first starts the rank, as for StartRank.


Cause = Literal[
    "exited",
    "stopped",
    "timed out",
    "out of memory",
    "out of GPU memory",
    "not started",
    "lost",
    "idle",
    "input lost",
    "idle GPU",
    "over share",
]


class Outcome(Struct, frozen=True):
    cause: Cause
    exit_code: int | None = None  # A negative code is a signal.
    detail: str = ""


class RankProgress(Reply, tag="RankProgress"):
    """All that a rank has reported so far."""

    metrics: dict[str, float] | None = None  # This is None until the rank has printed one.
    notes: tuple[str, ...] = ()
    is_lingering: bool = False  # Its command has succeeded, and its background processes run until a StopRank.
    is_serving: bool = False  # Another rank has run commands here through `ssh`, so the job needs this node.


class RankUsage(Reply, tag="RankUsage"):
    """All that has been sampled of a rank so far."""

    series: bytes  # This is a UsageSeries as JSON, which the head only stores.
    alerts: dict[str, str] = {}
    notes: tuple[str, ...] = ()


class RankEnded(Reply, tag="RankEnded"):
    outcome: Outcome
    notes: tuple[str, ...] = ()
    never_began: bool = False  # Nothing ran, for certain, so the rank may be started again.
    progress: RankProgress | None = None
    usage: JobUsage | None = None
    seconds_ago: float = 0  # A time of day would be wrong if the two hosts' clocks differ.
    sampled: RankUsage | None = None


class FindPeer(Request, tag="FindPeer"):
    """A job's `ssh` asks for the host's names, or else for the port of the rank's server."""

    rank: RankId
    wants_port: bool


class PeerFound(Reply, tag="PeerFound"):
    port: int = 0
    names: tuple[str, ...] = ()  # These are the host's names and addresses.


class KeepOnly(Request, tag="KeepOnly"):
    """Asks a keeper to end every rank that is not among these."""

    ranks: tuple[RankId, ...]


class Collect(Request, tag="Collect"):
    """Asks a keeper to drop old snapshots and private files, apart from these."""

    snapshots: frozenset[str]
    submissions: frozenset[str]


class RayHead(Struct, frozen=True):
    port: int
    epoch: str  # This changes whenever the head's Ray starts anew.
    uses_tls: bool = False  # A head of release 1 does not.


class NodeReport(Struct, frozen=True):
    index: int
    endpoint: Endpoint
    capacity: Capacity
    keeper_id: str  # This changes whenever the keeper starts anew.
    ray_epoch: str | None = None  # This names the Ray that the node has joined.
    ray_problem: str | None = None
    blocked: dict[str, str] = {}
    disk_problem: str | None = None  # One example is "its disk is full".
    host_name: str = ""
    setup_round: int = 0  # A host that is on no roster gives its own round.
    failed_gpus: tuple[str, ...] = ()  # The driver no longer shows the GPUs with these ids.
    sharing: HostSharing = HostSharing()


class RenewLease(Request, tag="RenewLease"):
    report: NodeReport


class Lease(Reply, tag="Lease", rename={"shutdown": "halt"}):
    ray: RayHead | None
    shutdown: Shutdown | None = None
    jobs_wait: bool = False  # Only while jobs wait does a node watch who else uses its GPUs.


class Member(Struct, frozen=True):
    report: NodeReport
    problem: str | None  # This says why the node cannot take new ranks.
    lost: bool  # Its lease ran out long enough ago that the ranks which hold one have ended.
    is_starting: bool = False  # Its only problem is that Ray is not up yet.
    is_silent: bool = False
    is_given_up: bool = False  # It has been silent for so long that its other ranks count as lost too.
    loss: str | None = None  # Its provider has said that it is gone, and why.


class WatchMembers(Request, tag="WatchMembers"):
    seen_version: int


class Members(Reply, tag="Members"):
    version: int
    ray: RayHead | None
    members: tuple[Member, ...]
    roster: Roster = ()


class SyncMembers(Request, tag="SyncMembers"):
    """The dispatcher answers once it has acted on its keeper's present Members."""


class ProbeGpus(Request, tag="ProbeGpus"):
    """Asks a keeper to check its GPUs now."""


class ProbedGpus(Reply, tag="ProbedGpus"):
    gpus: tuple[Gpu, ...]
    failed: tuple[str, ...]


class PublishShares(Request, tag="PublishShares"):
    """Asks a keeper to write this record for the other clusters on its host."""

    record: ShareRecord


class ReadShares(Request, tag="ReadShares"):
    """Asks the dispatcher who holds and awaits the GPUs of the cluster's hosts."""


class HeldGpu(Struct, frozen=True):
    node: int
    gpu: str
    holder: GpuHolder


class Shares(Reply, tag="Shares"):
    hosts: dict[int, str] = {}  # This gives each node's name.
    held: tuple[HeldGpu, ...] = ()
    users: tuple[UserShare, ...] = ()


class Announce(Request, tag="Announce"):
    """The dispatcher tells its keeper that it can start ranks, or that the queue changed."""

    ready: bool = False


AgentRequest = (
    Prepare
    | StartRank
    | StopRank
    | WatchRank
    | FindPeer
    | KeepOnly
    | Collect
    | RenewLease
    | WatchMembers
    | Announce
    | SyncMembers
    | ProbeGpus
    | PublishShares
    | ReadShares
)
AgentReply = Prepared | RankProgress | RankUsage | RankEnded | PeerFound | Lease | Members | ProbedGpus | Shares
