"""A task: what to run, where, and under which distributed framework."""

import re
from typing import Any, Literal, get_args

from msgspec import Struct

from sky.model.resources import Resources
from sky.model.shell import encode_text

MountMode = Literal["MOUNT", "COPY", "MOUNT_CACHED"]


class FrameworkSettings(Struct, frozen=True, kw_only=True, tag_field="name", forbid_unknown_fields=True):
    """The value of a task's `framework` key. Each framework has a subclass."""

    start_timeout: float = 300  # The framework has this many seconds to start.

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)


class RaySettings(FrameworkSettings, frozen=True, kw_only=True, tag="ray"):
    object_store_gib: float | None = None  # Each node gets an object store of this size.


class TorchSettings(FrameworkSettings, frozen=True, kw_only=True, tag="torch"):
    pass


class SparkSettings(FrameworkSettings, frozen=True, kw_only=True, tag="spark"):
    pass


class PsLiteSettings(FrameworkSettings, frozen=True, kw_only=True, tag="ps-lite"):
    servers: int = 1  # This counts the servers of all nodes together.
    rdma: bool = False


AnyFramework = RaySettings | TorchSettings | SparkSettings | PsLiteSettings
FRAMEWORKS: dict[str, type[AnyFramework]] = {kind.__struct_config__.tag: kind for kind in get_args(AnyFramework)}


class GitSource(Struct, frozen=True, kw_only=True):
    url: str
    ref: str | None = None


class GitState(Struct, frozen=True, kw_only=True):
    """Where a workdir stands in git. Both fields are None outside a repository, and before its first commit."""

    commit: str | None = None
    dirty: bool | None = None  # Whether the files that are sent differ from the commit.
    problem: str | None = None  # This says why git could not be asked.


class BucketMount(Struct, frozen=True, kw_only=True):
    """An existing bucket (`source` is its URL), or one called `name`, filled from local `uploads`."""

    name: str | None = None
    source: str | None = None
    uploads: tuple[str, ...] = ()
    store: str | None = None  # The name is in lower case.
    mode: MountMode = "MOUNT"
    persistent: bool = True


class Volume(Struct, frozen=True, kw_only=True):
    """Storage that a task mounts. A volume with a name outlives clusters, and one without ends with its cluster."""

    name: str | None = None
    sub_path: str = ""  # Only this folder of the volume is mounted. It is relative, and stays inside the volume.
    size_gib: float | None = None  # A provider that creates the volume gives it this size.
    config: dict[str, Any] = {}  # A provider reads its own keys here, such as `storage_class_name`.


class Unsupported(Struct, frozen=True, kw_only=True, rename={"workaround": "way_round"}):
    """Something that the task asks for and that cannot be honoured."""

    key: str
    where: str  # This is `file:line`, or the name of a flag.
    workaround: str

    def __str__(self) -> str:
        return f"{self.where}: {self.key} is not supported; {self.workaround}"


class Task(Struct, frozen=True, kw_only=True):
    name: str | None = None
    resources: tuple[Resources, ...] = (Resources(),)  # These are alternatives, and there is always one.
    ordered: bool = False  # Whether earlier alternatives are preferred.
    num_nodes: int = 1
    workdir: str | GitSource | None = None
    file_mounts: dict[str, str] = {}  # Each destination maps to its local source.
    bucket_mounts: dict[str, BucketMount] = {}  # Each destination maps to its bucket.
    envs: dict[str, str] = {}
    secrets: dict[str, str] = {}
    unset: tuple[str, ...] = ()  # These variables still need a value.
    unset_secrets: tuple[str, ...] = ()  # These names in `unset` are secrets.
    modules: tuple[str, ...] = ()  # These environment modules are loaded before `setup` and `run`.
    conda: str | None = None  # This environment is activated before `setup` and `run`.
    framework: AnyFramework | None = None
    setup: str | None = None
    run: str | tuple[str, ...] | None = None  # This is shell text, or an exact list of arguments.
    config: dict[str, Any] = {}  # Providers read this. It holds only mappings, lists, text and None.
    unsupported: tuple[Unsupported, ...] = ()
    notes: tuple[str, ...] = ()  # Each note names something that is valid, but may not be what was meant.
    volumes: dict[str, Volume] = {}  # Each destination maps to its volume.

    def __repr__(self) -> str:
        return f"Task({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        shown = {name: getattr(self, name) for name in self.__struct_fields__}
        return list((shown | {"secrets": dict.fromkeys(self.secrets, "***")}).items())


class Pipeline(Struct, frozen=True, kw_only=True):
    """The tasks of one file, which run one after another."""

    name: str | None = None
    tasks: tuple[Task, ...]


# The scripts that hosts run for a task

# Each tool knows only its own environments, so all are tried. An installer in `setup` may have left PATH alone.
CONDA_PROGRAMS = (
    'conda "${CONDA_EXE-}" mamba micromamba "${MAMBA_EXE-}" '
    "~/{miniconda3,miniconda,miniforge3,anaconda3}/bin/conda /opt/conda/bin/conda ~/.local/bin/micromamba"
)
_ACTIVATE = (
    f"__sky_activate() {{ local tool hook; for tool in {CONDA_PROGRAMS}; do "
    'command -v "$tool" > /dev/null || continue; '
    'case $tool in *conda) hook=$("$tool" shell.bash hook);; *) hook=$("$tool" shell hook --shell bash);; esac '
    '&& eval "$hook" && "${tool##*/}" activate "$1" && return; done; return 1; }'
)


def run_script(task: Task) -> bytes | None:
    if task.run is None:
        return None
    return _prelude(task, needs_conda=True) + encode_text(task.run if isinstance(task.run, str) else 'exec -- "$@"')


def typed_run(task: Task) -> bytes | None:
    """Returns the shell text of `run`, if its script holds more than that."""
    has_prelude = bool(task.modules or task.conda)
    return encode_text(task.run) if has_prelude and isinstance(task.run, str) else None


def setup_script(task: Task) -> bytes | None:
    # Setup may be what creates the conda environment.
    return _prelude(task, needs_conda=False) + encode_text(task.setup) if task.setup else None


def _prelude(task: Task, *, needs_conda: bool) -> bytes:
    """Returns the commands that load modules and conda. They hold no newline, so bash's line numbers stay right."""
    import shlex  # `sky status` loads this module, and need not pay for shlex.

    def fail(key: str, remedy: str) -> str:
        message = shlex.quote(f"sky: what the task names under `{key}` cannot be activated on this host; {remedy}.")
        return f"{{ echo {message} >&2; exit 1; }}"

    steps = []
    if task.modules:
        steps.append(f"module load {shlex.join(task.modules)} || {fail('modules', 'see `module avail` there')}")
    if task.conda:
        steps.append(_ACTIVATE)
        activate = f"__sky_activate {shlex.quote(task.conda)}"
        otherwise = fail("conda", "create it in setup, and put conda, mamba or micromamba on PATH or in `modules`")
        steps.append(f"{activate} || {otherwise}" if needs_conda else f"{{ {activate}; }} 2> /dev/null")
    return encode_text("".join(f"{step}; " for step in steps))


# A framework's services need the environment that `run` prepares, so the opening of `run` is run for them too.
# Since it runs twice, a word in it may hold no command substitution, pipe or redirection.
_WORD = r"""(?:[^\s;&|<>()'"\\`#]|'[^']*'|"[^"\\`(]*")+"""
_ENVIRONMENT_FILE = r"\b(?:activate|conda\.sh|bashrc|profile|env|env\.sh)"  # Another script may be the job.
_PREPARING = "|".join(
    (
        rf"(?:source|\.)[ \t]+(?=\S*{_ENVIRONMENT_FILE}['\"]?[\s;&]){_WORD}(?:[ \t]+{_WORD})*",
        rf"(?:export|unset|set|cd|module|ml|(?:conda|mamba|micromamba)[ \t]+activate)(?:[ \t]+{_WORD})*",
        r'eval[ \t]+"\$\((?:conda|mamba|micromamba) shell[\w .-]*\)"',
        r"(?:source|\.)[ \t]+\"?\$\(conda info --base\)[\w/.\"]*",
    )
)
_OPENING = rf"(?:\s|#.*\n|(?:{_PREPARING})(?:[ \t]+#.*)?[ \t]*(?:\n|;|&&))*"


def opening_of(run: str) -> str:
    """Returns the first commands of `run`, as far as they only prepare its environment."""
    match = re.match(_OPENING, run)
    opening = match[0] if match else ""
    return f"{opening}true" if opening.strip() else ""  # The opening may end in `&&`.
