"""What the client and a keeper say to each other.

Tags and field names cross the wire between releases, so they never change, even when a class is renamed.
"""

from collections import Counter

from msgspec import Struct

from sky.model.cluster import HostState, Roster
from sky.model.demand import NodeState, Slot
from sky.model.gpus import Gpu, GpuUsage
from sky.model.images import ContainerRuntime, ImageLayer, JobContainer
from sky.model.jobs import AttemptRecord, Job, JobSpec, ShellContext
from sky.model.resources import Autostop
from sky.model.snapshot import Mount
from sky.model.states import JobStatus


class Request(Struct, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    """Defaults are not sent, so an older cluster refuses only the requests that use what it lacks."""


class Reply(Struct, tag=True, omit_defaults=True):
    """Unknown fields are ignored, so an older client can read a newer cluster."""


class Done(Reply, tag="Done"):
    pass


class Failure(Reply, tag="Failure"):
    kind: str  # This is the `kind` of a class in sky.model.errors.
    message: str


class Heartbeat(Reply, tag="Heartbeat"):
    """Says that the request is still being handled, so that the other side can put a time limit on silence."""


class Submit(Request, tag="Submit"):
    spec: JobSpec
    secrets: dict[bytes, bytes] = {}
    points: tuple[dict[str, str], ...] = ()  # Each point of a sweep becomes one job.
    shell: ShellContext | None = None
    lowest_id: int = 1  # A companion cluster numbers its jobs from here.


class Submitted(Reply, tag="Submitted"):
    first_job: int
    count: int
    lost_nodes: tuple[int, ...] = ()  # These hosts of a pool have been silent past their lease, and may have rebooted.
    image: str | None = None  # The job runs in a container of this image.
    roster_digest: int = 0  # By this a client sees that its copy of the roster is out of date.

    @property
    def job_ids(self) -> tuple[int, ...]:
        return tuple(range(self.first_job, self.first_job + self.count))


class NeedSnapshots(Reply, tag="NeedSnapshots"):
    snapshots: tuple[str, ...]


class PutSnapshot(Request, tag="PutSnapshot"):
    """Offers a snapshot. The keeper answers with NeedBlobs, receives those blobs, and then says Done."""

    manifest: bytes
    private_to: str | None = None  # Credentials are kept only until this submission's setup has run.


class NeedBlobs(Reply, tag="NeedBlobs"):
    digests: tuple[str, ...]


class Chunk(Reply, tag="Chunk"):
    data: bytes
    last: bool = False


class CheckMounts(Request, tag="CheckMounts"):
    mounts: tuple[Mount, ...]
    in_container: bool = False  # The job has an image, so each node also checks that it can run one.


class FindContainer(Request, tag="FindContainer"):
    """Asks for the container that the cluster last used for an image of this name."""

    name: str


class ContainerFound(Reply, tag="ContainerFound"):
    container: JobContainer | None = None


class KeepContainer(Request, tag="KeepContainer"):
    """Records a container, for later jobs that name its image."""

    container: JobContainer
    is_default: bool = False  # Jobs that name no image run in it too.


class FindRuntime(Request, tag="FindRuntime"):
    """Asks how the host runs containers. If it cannot, the Failure says why."""


class RuntimeFound(Reply, tag="RuntimeFound"):
    runtime: ContainerRuntime


class FindLayers(Request, tag="FindLayers"):
    """Asks which of these layers the host lacks. It is answered by NeedBlobs."""

    digests: tuple[str, ...]


class PutLayer(Request, tag="PutLayer"):
    """Delivers a layer of an image. Its Chunks follow, and the keeper then says Done."""

    layer: ImageLayer


class FetchLayer(Request, tag="FetchLayer"):
    """Has the host download a layer itself. It is answered by LayerProgress, and then Done or a Failure."""

    layer: ImageLayer
    url: str
    authorization: str | None = None


class LayerProgress(Reply, tag="LayerProgress"):
    size: int  # This many bytes have arrived.


class ListJobs(Request, tag="ListJobs"):
    job_ids: tuple[int, ...] = ()
    group: int | None = None
    finished_limit: int | None = None  # Only this many of the newest finished jobs are listed.
    only_controllers: bool = False
    folds_sweeps: bool = False  # A sweep then counts once towards the limit, and a large one is counted, not listed.
    submission: str | None = None  # Only the first job of this submission is listed, if the queue has it.


class Jobs(Reply, tag="Jobs"):
    jobs: list[Job]
    left_out: int = 0
    is_stale: bool = False  # Some jobs are unfinished, yet nothing runs that could finish them.
    # Where many jobs are listed only in part, these count all of them. The key is the id of the first.
    counts: dict[int, dict[JobStatus, int]] = {}
    # By these two a client sees that its record of the cluster is out of date. Release 1 sends neither.
    is_running: bool | None = None
    roster_digest: int = 0


class AwaitJobs(Request, tag="AwaitJobs"):
    """Asks for JobCounts, which come as soon as all the jobs have ended, or else after half a second."""

    which: ListJobs


class JobCounts(Reply, tag="Tally"):
    counts: dict[JobStatus, int]
    is_live: bool = True  # If this is false, nothing runs that could change the counts.

    @classmethod
    def of(cls, jobs: list[Job]) -> "JobCounts":
        return cls(dict(Counter(job.status for job in jobs)), is_live=False)

    @property
    def are_all_final(self) -> bool:
        return all(status.is_final for status in self.counts)

    @property
    def exit_code(self) -> int:
        codes = {status.exit_code for status in self.counts}
        return next((code for code in (101, 100, 103) if code in codes), 0)

    def in_words(self) -> str:
        ended = sum(count for status, count in self.counts.items() if status.is_final)
        parts = ", ".join(f"{self.counts[status]} {status}" for status in JobStatus if status in self.counts)
        return f"{ended} of {sum(self.counts.values())} jobs have ended: {parts}"


class GetSpec(Request, tag="GetSpec"):
    job_id: int


class Spec(Reply, tag="Spec"):
    spec: JobSpec


class GetSlots(Request, tag="GetSlots"):
    job_id: int


class Slots(Reply, tag="Slots"):
    slots: tuple[Slot, ...]  # These belong to the job's last attempt.


class GetAttempts(Request, tag="GetAttempts"):
    job_id: int


class Attempts(Reply, tag="Attempts"):
    attempts: tuple[AttemptRecord, ...]  # The oldest is first. The last may be running.


class ListRecords(Request, tag="ListRecords"):
    job_ids: tuple[int, ...] = ()  # An empty tuple means all jobs.


class Records(Reply, tag="Records"):
    specs: dict[int, JobSpec]  # The key is the id of a submission's first job.
    attempts: dict[int, tuple[AttemptRecord, ...]]  # The key is a job's id.


class ReadReports(Request, tag="ReadReports"):
    """Asks for the small files beside a job's logs: its usage over time, and the result of its --on-end command."""

    job_id: int


class Reports(Reply, tag="Reports"):
    files: dict[str, bytes]  # The key is the file's name.


class ListNeeds(Request, tag="ListNeeds"):
    pass


class Needs(Reply, tag="Needs"):
    """What a cluster's jobs still need on its hosts, and `sky clean` must therefore leave."""

    snapshots: frozenset[str] = frozenset()
    mounts: frozenset[bytes] = frozenset()  # These are the destinations of the cluster's mounts.
    jobs: frozenset[int] = frozenset()  # The logs of these jobs must stay, as must those of any after `latest_job`.
    latest_job: int = 0
    has_unfinished_jobs: bool = False


class ReadGpus(Request, tag="ReadCards"):
    pass


class GpuHolder(Struct, frozen=True):
    user: str
    cluster: str
    job_id: int
    share: float  # This is 1 for a whole GPU.
    preemptible: bool = False
    is_outside: bool = False  # The job belongs to another cluster on the host.


class UserShare(Struct, frozen=True):
    """What one person holds and awaits through one cluster."""

    user: str
    cluster: str
    holds: dict[str, float]  # This gives the number of GPUs on each host.
    waiting_jobs: int
    waiting_gpus: float
    waiting_on: tuple[str, ...]  # The waiting jobs could start on these hosts.
    recent_gpu_hours: float


class GpuState(Struct, frozen=True, rename={"gpu": "card"}):
    node: int
    gpu: Gpu
    usage: GpuUsage
    jobs: tuple[int, ...] = ()
    other: str | None = None  # This names whoever holds the GPU from outside the queue.
    host: str = ""
    holders: tuple[GpuHolder, ...] = ()


class GpuStates(Reply, tag="CardStates", rename={"gpus": "cards"}):
    gpus: tuple[GpuState, ...]
    users: tuple[UserShare, ...] = ()  # The one who has used the least comes first.


class Follow(Request, tag="Follow"):
    """Asks for a job's output. It is answered by LogChunk and JobUpdate, up to a JobUpdate that is `last`."""

    job_id: int | None = None  # None means the latest job.
    offsets: dict[str, int] = {}  # The client already has this much of each stream.
    until_end: bool = True
    tail: int | None = None


class LogChunk(Reply, tag="LogChunk"):
    stream: str
    offset: int
    data: bytes
    ranks: int  # The stream's attempt has this many ranks.


class JobUpdate(Reply, tag="JobUpdate"):
    job: Job
    last: bool = False


class ListLogs(Request, tag="ListLogs"):
    job_id: int


class LogSizes(Reply, tag="LogSizes"):
    sizes: dict[str, int]  # The streams are in order, and each has this many bytes.


class ReadLog(Request, tag="ReadLog"):
    """Asks for part of one stream of a job's output. It is answered by one Chunk, of a mebibyte at most."""

    job_id: int
    stream: str
    offset: int
    limit: int


class SearchLog(Request, tag="SearchLog"):
    """Asks for the lines of one stream that hold some text. A long search takes several requests."""

    job_id: int
    stream: str
    text: bytes
    limit: int  # The reply has at most this many matches.
    offset: int = 0
    ignores_case: bool = False  # This holds for ASCII letters only.
    skips_unended_line: bool = False  # The last line is left for a later search, since the job may add to it.


class LogMatch(Struct, frozen=True, array_like=True):
    offset: int
    line: bytes  # A long line is cut around the match.


class LogMatches(Reply, tag="LogMatches"):
    matches: list[LogMatch]
    offset: int  # The search continues from here.
    is_complete: bool = False


class Cancel(Request, tag="Cancel"):
    """Cancels jobs. It is answered by Jobs once their processes are gone."""

    job_ids: tuple[int, ...] = ()
    group: int | None = None
    everything: bool = False
    only_waiting: bool = False  # A job that has begun is left alone.
    is_brief: bool = False  # Of many jobs, the reply counts all, and lists only some that have not ended.


class Drain(Request, tag="Drain"):
    """Ends the running jobs and starts no more, because the cluster is about to stop or terminate."""

    reason: str
    keep_waiting: bool
    hosts_are_gone: bool = False  # If this is set, the running jobs count as failed, not as cancelled.


class Resume(Request, tag="Resume"):
    """Undoes a Drain, for a cluster whose stop was interrupted."""


class Pack(Request, tag="Pack"):
    """Asks for a path as the Chunks of a tar stream. With no path, the stream holds the logs of all jobs."""

    path: bytes | None = None
    node: int = 0


class Describe(Request, tag="Describe"):
    wait_seconds: float = 0  # The head waits this long for every node to be ready.
    ask_nodes: bool = False  # The head contacts each node, and so finds one that has only just failed.


class SetAutostop(Request, tag="SetAutostop"):
    autostop: Autostop | None
    logs_url: str | None = None  # The logs are copied to this bucket before the cluster terminates.
    await_job_seconds: float = 0  # The cluster is not idle for this long, unless a job comes first.
    deadline: float | None = None  # At this epoch time the budget is spent, and the cluster ends even if jobs run.


class PreemptionNotice(Request, tag="GiveNotice"):
    """Says that the cloud or the HPC site is about to take the machines back."""


class NodesLost(Request, tag="NodesLost"):
    """Says that the provider no longer runs these nodes, so that the head stops waiting for their jobs."""

    causes: dict[int, str]


class Shutdown(Struct, frozen=True):
    """A node shuts down after `seconds` if it hears nothing more. 0 means now, and None means never."""

    seconds: float | None
    down: bool
    reason: str = ""
    is_urgent: bool = False  # The node may not stay on to finish its uploads.
    is_removal: bool = False  # This node alone leaves the cluster, which goes on.


class Description(Reply, tag="Description", rename={"shutdown": "halt"}):
    running: bool
    nodes: tuple[NodeState, ...] = ()
    problem: str | None = None  # This says what is wrong with the cluster.
    autostop: Autostop | None = None
    shutdown: Shutdown | None = None  # This is set once the cluster has begun to shut itself down.
    is_drained: bool = False  # A drained cluster refuses jobs until a Resume.
    blocked_link: str | None = None  # A login node could not reach the head. This names the address and the error.
    roster: Roster = ()  # Only the head of a pool's cluster has one.
    has_ended: bool = False  # A client has taken the cluster down.
    is_starting: bool = False  # Nothing is wrong, except that Ray or the dispatcher is still starting.


class ChangeRoster(Request, tag="ChangeRoster"):
    """Changes which hosts a pool's cluster has. It is answered by RosterStatus, and with no fields it only asks."""

    enrol: Roster = ()  # Each replaces the entry with its identity or name, or else gets the next id.
    states: dict[int, HostState] = {}  # The key is the node's id.
    absent: tuple[int, ...] = ()  # The client could not start these nodes.
    probe_gpus: bool = False  # Each node that answers checks its GPUs first.
    setup_rounds: dict[
        int, int
    ] = {}  # Each of these nodes runs the earlier setups again, unless it has had this round.
    secrets: dict[bytes, bytes] = {}  # The earlier setups get these, since the head has not kept their own.


class NodeActivity(Struct, frozen=True, omit_defaults=True):
    problem: str | None = None  # This says why the node cannot run jobs, whether or not it is drained.
    running: tuple[int, ...] = ()  # These jobs have a rank there.
    owed_setups: tuple[int, ...] = ()  # The node has yet to finish the setups of these jobs.
    failed_setup: int | None = None


class RosterStatus(Reply, tag="RosterStatus"):
    roster: Roster
    activity: dict[int, NodeActivity] = {}  # The key is the node's id.
    stranded: tuple[int, ...] = ()  # These waiting jobs fit on no set of the hosts that take jobs.
    uses_buckets: bool = False  # A setup that a new node would run needs rclone.


ClientRequest = (
    Submit
    | PutSnapshot
    | CheckMounts
    | FindContainer
    | KeepContainer
    | FindRuntime
    | FindLayers
    | PutLayer
    | FetchLayer
    | ListJobs
    | Follow
    | ListLogs
    | ReadLog
    | SearchLog
    | Cancel
    | Drain
    | Resume
    | Pack
    | Describe
    | SetAutostop
    | PreemptionNotice
    | NodesLost
    | AwaitJobs
    | GetSpec
    | GetSlots
    | GetAttempts
    | ListRecords
    | ReadReports
    | ListNeeds
    | ReadGpus
    | ChangeRoster
)
ClientReply = (
    Done
    | Failure
    | Heartbeat
    | Submitted
    | NeedSnapshots
    | NeedBlobs
    | ContainerFound
    | RuntimeFound
    | LayerProgress
    | Chunk
    | Jobs
    | LogChunk
    | LogSizes
    | LogMatches
    | JobUpdate
    | Description
    | JobCounts
    | Spec
    | Slots
    | Attempts
    | Records
    | Reports
    | Needs
    | GpuStates
    | RosterStatus
)
