"""The reference names every command, flag, key, state and public name, and the architecture page matches the tree."""

import inspect
import re

import click
import pytest
from msgspec import structs

import sky
from sky.model.resources import Autostop, JobRecovery
from sky.model.states import EndReason
from sky.operations.managed.host import ManagedSettings
from sky.providers.aws.config import AwsConfig
from sky.providers.batch.config import SiteAccess
from sky.providers.cloud.provider import VmConfig
from sky.providers.gcp.config import GcpConfig, Images
from sky.providers.host_settings import HostSettings
from sky.providers.kubernetes.config import CustomMetadata, KubernetesConfig, KueueSettings
from sky.providers.local.provider import LocalSettings
from sky.providers.lsf.config import LsfSettings
from sky.providers.registry import PROVIDERS
from sky.providers.runpod.config import RunpodConfig
from sky.providers.slurm.config import SlurmSettings
from sky.providers.ssh.provider import Pool
from sky.state.config import ClusterSettings
from sky.task import resources, tasks, volumes
from tests.compatibility.surface import commands
from tests.docs.pages import CHECKOUT

COMMANDS = {" ".join(path): command for path, command in commands() if not isinstance(command, click.Group)}


def sections(page):
    """Returns the text under each heading of a page, up to the next heading."""
    text = re.sub(r"(?ms)^```.*?^```", lambda block: block[0].replace("\n", " ").replace("```", "`"), read(page))
    _, *parts = re.split(r"(?m)^#+ (.*)\n", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def read(page):
    return (CHECKOUT / f"docs/{page}.md").read_text()


def code_words(text):
    """Returns the words that a text sets as code, so that a key such as `name` is not found in a sentence."""
    return {word for span in re.findall(r"`+([^`]+)`+", text) for word in re.findall(r"[\w-]+", span)}


def missing(names, text):
    return sorted(set(names) - code_words(text))


def keys_of(*kinds):
    return {field.encode_name for kind in kinds for field in structs.fields(kind)}


def flags_of(command, *, hidden):
    options = [option for option in command.params if isinstance(option, click.Option) and option.hidden == hidden]
    return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


def described(command):
    """Returns a command's section of the page, with the lists of shared flags that the section links to."""
    found = sections("reference/cli")
    own = "".join(text for heading, text in found.items() if command in heading.split(", "))
    return own + "".join(text for heading, text in found.items() if f"(#{heading.lower().replace(' ', '-')})" in own)


def test_a_name_in_a_sentence_or_inside_another_name_does_not_count():
    assert missing(["name", "--env", "--env-file"], "Its name is in `--env-file FILE`.") == ["--env", "name"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_described_with_all_its_flags(name):
    command, for_skypilot = COMMANDS[name], sections("reference/cli")["SkyPilot's flags"]
    if command.hidden:
        assert f"`{name}`" in for_skypilot
    else:
        assert described(name)
        assert missing(flags_of(command, hidden=False), described(name)) == []
        assert missing(flags_of(command, hidden=True), described(name) + for_skypilot) == []


def test_the_command_line_page_names_no_flag_that_does_not_exist():
    known = {flag for _, command in commands() for hidden in (True, False) for flag in flags_of(command, hidden=hidden)}
    named = {word for word in code_words(read("reference/cli")) if re.match(r"--?[a-zA-Z]", word)}
    assert named - known == {"--help"}


@pytest.mark.parametrize(
    ("page", "keys"),
    [
        ("tasks", {*tasks._KEYS, *tasks._GROUP_KEYS, *resources._KEYS, *resources._GROUPS}),
        ("tasks", keys_of(Autostop, JobRecovery)),
        ("storage", {*tasks._BUCKET_KEYS, *volumes._KEYS}),
        ("frameworks", {*tasks._FRAMEWORK_KEYS, *tasks.FRAMEWORKS}),
    ],
    ids=["task", "resources", "storage", "frameworks"],
)
def test_every_key_of_a_task_is_described(page, keys):
    assert missing(keys, read(f"reference/{page}")) == []


SETTINGS = {
    "ssh": ("config", "ssh", keys_of(Pool, HostSettings)),
    "local": ("config", "local", keys_of(LocalSettings)),
    "clusters": ("config", "clusters", keys_of(ClusterSettings)),
    "jobs": ("config", "jobs", keys_of(ManagedSettings)),
    "slurm": ("hpc", "Settings", keys_of(SiteAccess, SlurmSettings)),
    "lsf": ("hpc", "Settings", keys_of(SiteAccess, LsfSettings)),
    "kubernetes": ("kubernetes", "Settings", keys_of(KubernetesConfig, KueueSettings, CustomMetadata)),
    "aws and gcp": ("clouds", "Settings", keys_of(VmConfig)),
    "aws": ("aws", "Settings", keys_of(AwsConfig) - keys_of(VmConfig)),
    "gcp": ("gcp", "Settings", keys_of(GcpConfig, Images) - keys_of(VmConfig)),
    "runpod": ("runpod", "Settings", keys_of(RunpodConfig)),
}


@pytest.mark.parametrize("section", sorted({*SETTINGS, *PROVIDERS}))
def test_every_key_of_the_configuration_is_described(section):
    page, heading, keys = SETTINGS[section]
    assert missing(keys, sections(f"reference/{page}")[heading]) == []


@pytest.mark.parametrize(
    ("page", "heading", "names"),
    [
        ("jobs", "States", {*sky.JobStatus, *EndReason} - {"INIT", "FAILED_DRIVER"}),
        ("jobs", "The record of a job", keys_of(sky.Job, sky.JobRecord)),
        ("managed-jobs", "States", set(sky.ManagedStatus) - {"SUBMITTED", "FAILED_PRECHECKS"}),
        ("clusters", "Statuses", set(sky.ClusterStatus)),
        ("cli", "JSON output", keys_of(sky.ClusterInfo, sky.DiskSpace, sky.ManagedJob, sky.ClusterCost)),
        ("cli", "JSON output", keys_of(sky.Diagnosis, sky.GpuListing, sky.HostInfo, sky.StorageInfo)),
    ],
    ids=["job states", "job fields", "managed states", "cluster statuses", "cluster fields", "inventory fields"],
)
def test_every_state_and_field_that_sky_reports_is_described(page, heading, names):
    # The states that are left out exist only so that SkyPilot's programs can name them.
    assert missing(names, sections(f"reference/{page}")[heading]) == []


def test_every_public_name_is_described():
    classes = [name for name, value in vars(sky.clouds).items() if inspect.isclass(value) and name[0] != "_"]
    methods = [name for kind in (sky.Task, sky.Executor, sky.Rows) for name in vars(kind) if name[0] != "_"]
    names = {*sky.__all__, *sky.jobs.__all__, *classes, *methods, *keys_of(sky.Queueing, sky.Plan)}
    assert missing(names, read("reference/api")) == []


def test_the_signatures_on_the_api_page_are_real():
    signatures = re.findall(r"`(\w+)\(([^`]+)\)`", sections("reference/api")["Functions"])
    assert len(signatures) > 25
    for name, arguments in signatures:
        real = inspect.signature(getattr(sky, name)).parameters
        for keyword, default in re.findall(r"(\w+)=([^,]+)", arguments):
            assert repr(real[keyword].default) == default.replace('"', "'"), (name, keyword)


def test_the_architecture_page_names_every_folder_and_no_missing_file():
    text = read("internals/architecture")
    named = set(re.findall(r"`(\w[\w/]*(?:/|\.py))`", text))
    folders = [file.parent for parent in ("sky", "sky/agent") for file in (CHECKOUT / parent).glob("*/__init__.py")]
    assert [folder.name for folder in folders if f"{folder.name}/" not in named] == []
    files = [file for top in ("sky", "tests") for file in (CHECKOUT / top).rglob("*.py")]
    paths = {str(file) for file in files} | {f"{file.parent}/" for file in files}
    assert [name for name in sorted(named) if not any(path.endswith(f"/{name}") for path in paths)] == []
