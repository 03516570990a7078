"""Slurm's keys in config.yaml and in a task, the checks on `sbatch_options`, and a request's directives."""

import math
import re

from msgspec import field, structs

from sky.model.errors import InvalidInputError
from sky.providers.batch.config import AllocationRequest, BatchSettings, directive_text, plain_word

_REFUSED = {
    "job-name output error input open-mode chdir": "sky sets it, to find the job and its output again. Remove it",
    "array wrap wait test-only quiet help usage version": "a cluster is one plain batch job. Remove it",
    "requeue no-kill": "a cluster ends with its job, and with any of its nodes. Remove it",
    "nodes ntasks ntasks-per-node ntasks-per-gpu tasks-per-node": "set num_nodes, or pass --num-nodes",
    "cpus-per-task cpus-per-gpu": "set resources.cpus, or pass --cpus",
    "mem": "set resources.memory, or pass --memory",
    "gpus gpus-per-node gpus-per-task gpus-per-socket": "pass --gpus, and set `gpu_option` to say how it is asked for",
}
_REMEDIES = {name: remedy for names, remedy in _REFUSED.items() for name in names.split()}
# These options are merged with what the task or the site says elsewhere.
_MERGED = ("partition", "account", "time", "gres", "clusters", "signal", "constraint", "mem-per-cpu", "mem-per-gpu")
_VARIABLES = {
    "time": "SBATCH_TIMELIMIT",
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "${!SBATCH_MEM_PER_@}"),
    **dict.fromkeys(("gres", "gpus-per-node"), "SBATCH_GRES ${!SBATCH_GPUS@}"),
}
# These are Linux's numbers, which the client's own system need not share.
_SIGNAL_NAMES = {
    "1": "HUP",
    "2": "INT",
    "3": "QUIT",
    "10": "USR1",
    "12": "USR2",
    "14": "ALRM",
    "15": "TERM",
    "23": "URG",
}
_SIGNAL = re.compile(r"(?:([BR]{1,2}):)?(?:SIG)?(\w+)(@\d+)?", re.IGNORECASE | re.ASCII)
_TIME = re.compile(r"(?:(\d{1,6})-)?(\d{1,9})(?::(\d{1,6}))?(?::(\d{1,6}))?", re.ASCII)


class SlurmSettings(BatchSettings, frozen=True, kw_only=True):
    queue: str | None = field(default=None, name="partition")
    options: dict[str, str | None] = field(default={}, name="sbatch_options")


def read_options(settings: BatchSettings) -> BatchSettings:
    options = dict(_checked(key, value) for key, value in settings.options.items())
    queue, account, time, cluster = (options.pop(key, None) for key in ("partition", "account", "time", "clusters"))
    cluster = cluster or settings.clusters
    return structs.replace(
        settings,
        queue=queue or settings.queue,
        account=account or settings.account,
        walltime=parse_time(time) if time else settings.walltime,
        clusters=one_cluster(cluster, "`clusters`") if cluster else None,
        options=options,
    )


def one_cluster(name: str, source: str) -> str:
    """A job's id means something only in one cluster."""
    if name == "all" or not re.fullmatch(r"\w[\w.-]*", name):
        raise InvalidInputError(
            f"{source} is {name!r}, but sky needs one cluster. Set `clusters: NAME` in config.yaml."
        )
    return name


def forwarded_signal(request: AllocationRequest) -> str | None:
    """Returns the name of the signal that the batch script gets before its wall time ends, and passes on to jobs."""
    option = _options_of(request).get("signal") or "false"
    return None if option == "false" else re.split("[:@]", option)[1]


def directives(request: AllocationRequest) -> list[str]:
    options = _options_of(request)
    gpus = ":".join(filter(None, (request.gpu_model, str(request.gpus)))) if request.gpus else None
    gpu_gres = f"gpu:{gpus}" if gpus and request.gpu_option == "gres" else None
    if gpus and request.gpu_option == "none":
        options.setdefault("exclusive", None)  # Nothing else would keep two jobs from the same GPUs.
    if feature := request.gpu_constraint:
        other = options.get("constraint") or "false"
        options["constraint"] = feature if other == "false" else f"{feature}&{f'({other})' if '|' in other else other}"
    # sbatch takes only one kind of memory request. A size for the node comes first, and then the task's own option.
    memory_mib = request.total_memory_mib
    sizes = [name for name, value in options.items() if name.startswith("mem-per-") and value != "false"]
    for name in sizes if memory_mib else sizes[:-1]:
        del options[name]
    if memory_mib and request.memory_option == "mem-per-cpu":
        memory_mib = math.ceil(memory_mib / request.cpus)
    own = {
        "clusters": request.site_cluster,
        "nodes": request.num_nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": request.cpus,
        request.memory_option: memory_mib and f"{memory_mib}M",
        "gpus-per-node": gpus if request.gpu_option == "gpus-per-node" else None,
        "gres": ",".join(filter(None, (gpu_gres, options.pop("gres", None)))),
        "partition": request.queue,
        "account": request.account,
        "time": request.minutes and f"{request.minutes // 60}:{request.minutes % 60:02}:00",
    }
    lines = [f"--{name}={value}" for name, value in own.items() if value]
    for name, value in options.items():
        if value is None or value == "true":
            lines.append(f"--{name}")
        elif value != "false":
            lines.append(f'--{name}="{value}"')
    return lines


def variables_that_outrank(script: str) -> list[str]:
    """The variables that would override the script's directives, as shell words. Others stay the user's defaults."""
    names = re.findall(r"^#SBATCH --([a-z0-9-]+)", script, re.MULTILINE)
    return [_VARIABLES.get(name, f"SBATCH_{name.upper().replace('-', '_')}") for name in names]


def parse_time(text: str) -> float:
    """Returns the seconds in a time of the form M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    found = _TIME.fullmatch(text.strip())
    days, *parts = found.groups() if found else (None,)
    numbers = [int(part) for part in parts if part is not None]
    units = (3600, 60, 1) if days is not None or len(numbers) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))
    if not seconds:
        raise InvalidInputError(f"sbatch_options: {text!r} is not a time. Write 30 (minutes), 1:30:00 or 2-12:00:00.")
    return seconds


def _options_of(request: AllocationRequest) -> dict[str, str | None]:
    """Release 1 stored options as they were written."""
    return {name: _normalised(name, value) for name, value in request.options.items()}


def _normalised(name: str, value: str | None) -> str | None:
    if value and value.lower() in ("true", "false"):
        value = value.lower()
    return _signal_for_the_script(value or "") if name == "signal" and value != "false" else value


def _checked(key: str, value: str | None) -> tuple[str, str | None]:
    name = key.removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise InvalidInputError(f"sbatch_options: {key!r} is not an option. Use its long name, such as qos.")
    if name in _REMEDIES:
        raise InvalidInputError(f"sbatch_options cannot hold {name}: {_REMEDIES[name]}.")
    # sbatch takes any clear abbreviation.
    if name not in _MERGED and any(whole.startswith(name) for whole in (*_REMEDIES, *_MERGED)):
        raise InvalidInputError(f"sbatch_options: {name} is an abbreviation. Write the option's whole name.")
    value = _normalised(name, value)
    if name == "gres" and value and re.search(r"(^|,)(gres[:/])?gpu\b", plain_word(value, "the value of gres")):
        raise InvalidInputError(f"sbatch_options cannot ask for GPUs: {_REMEDIES['gpus']}.")
    return name, directive_text(value, f"the value of {name}") if value else None


def _signal_for_the_script(text: str) -> str:
    """Without `B:`, Slurm would signal sky's own processes, and at some sites only those."""
    if found := _SIGNAL.fullmatch(text):
        flags, word, when = found.groups("")
        name = _SIGNAL_NAMES.get(word, word.upper())
        if name in _SIGNAL_NAMES.values():
            return f"{'R' * ('R' in flags.upper())}B:{name}{when}"
    names = ", ".join(_SIGNAL_NAMES.values())
    raise InvalidInputError(
        f"sbatch_options: {text!r} cannot be passed on to jobs. Write SIGNAL@SECONDS, with one of {names}."
    )
