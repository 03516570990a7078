"""SkyPilot's flags, commands and settings files, through the command line in this process."""

import json
import sys
import time
from types import SimpleNamespace

import pytest
import yaml

from sky.cli import commands
from sky.cli.commands import managed
from sky.cli.terminal import terminal
from sky.model.cluster import Login
from sky.model.managed import ManagedStatus, Progress
from sky.model.states import JobStatus
from sky.model.task import Task
from sky.operations.managed.journal import Journal, Order
from sky.operations.managed.listing import _managed_job
from sky.providers.aws.config import read_config as read_aws_config
from sky.providers.base import Diagnosis
from sky.providers.batch.offers import sites_named
from sky.providers.slurm.provider import Slurm
from sky.state import config
from sky.transport.openssh_command import SshCommand
from sky.transport.paramiko_ssh import look_up
from tests.operations.test_tables import job
from tests.planning.conftest import home, stocked  # noqa: F401

SITE = {"taurus": {"login": "me@login1", "partition": "gpu", "sbatch_options": {"qos": "normal", "exclusive": True}}}


@pytest.fixture
def user(stocked, monkeypatch):  # noqa: F811
    monkeypatch.chdir(stocked.folder)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    for folder in (".sky", ".slurm"):
        (stocked.folder / folder).mkdir()
    yield stocked
    config.overrides.clear()


@pytest.fixture
def sky(user, monkeypatch, capfd):
    def run(*words):
        config.overrides.clear()
        monkeypatch.setattr(sys, "argv", ["sky", *words])
        monkeypatch.setattr(terminal, "_warnings", set())
        monkeypatch.setattr(terminal, "assume_yes", False)
        code = commands.run_command_line()
        return SimpleNamespace(code=code, **capfd.readouterr()._asdict())

    return run


@pytest.mark.parametrize("line", ["api start --deploy", "api stop", "ssh up --infra lab --async", "ssh down"])
def test_what_sky_does_without_succeeds(sky, line):
    done = sky(*line.split())
    assert done.code == 0 and done.err.startswith("Nothing is needed")


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("serve up x.yaml -n s", "sky port-forward"),
        ("volumes ls", "file_mounts"),
        ("local up", "--infra local"),
        ("api login -e x", "sky hosts add"),
        ("jobs pool apply", "sky exec"),
    ],
)
def test_what_sky_lacks_fails_with_an_alternative(sky, line, remedy):
    done = sky(*line.split())
    assert done.code == 1 and remedy in done.err


def test_a_cluster_named_up_still_gets_its_shell(monkeypatch):
    from sky.cli.commands import skypilot

    monkeypatch.setattr(skypilot, "find_cluster", lambda name: name == "up")
    assert skypilot.stand_in_for(["ssh", "up"]) is None and skypilot.stand_in_for(["ssh", "down"])


@pytest.mark.parametrize("path", [["launch"], ["exec"], ["jobs", "launch"]])
@pytest.mark.parametrize(("flags", "is_detached"), [([], False), (["--async"], True), (["--no-async"], False)])
def test_async_detaches(path, flags, is_detached):
    command = commands.sky.get_command(commands.sky.make_context("sky", path[:]), path[0])
    command = command.commands[path[1]] if path[1:] else command
    assert command.make_context("c", flags[:]).params["detach_run"] is is_detached


def test_validate_names_gpus_of_any_type_as_the_queue_does(sky, user):
    assert "on 1 node with GPU:2." in sky("validate", user.write("plain.yaml", "run: ls"), "--gpus", "2").out


def test_git_flags_replace_the_workdir_or_its_ref(sky, user):
    def workdir(*words):
        return json.loads(sky("validate", *words, "-o", "json").out)["workdir"]

    folder = user.write("folder.yaml", "workdir: .\nrun: ls")
    repository = user.write("git.yaml", "workdir: {url: 'https://h/a.git', ref: old}\nrun: ls")
    assert workdir(folder, "--git-url", "file:///b", "--git-ref", "v1") == {"url": "file:///b", "ref": "v1"}
    assert workdir(repository, "--git-ref", "v1") == {"url": "https://h/a.git", "ref": "v1"}
    assert workdir(repository, "--git-url", "file:///b") == {"url": "file:///b", "ref": None}
    assert "needs a repository" in sky("validate", folder, "--git-ref", "v1").err
    assert "give just one" in sky("validate", folder, "--git-url", "file:///b", "--workdir", ".").err


def test_config_flags_reach_the_batch_script_and_merge_with_the_task_and_the_site(sky, user):
    user.configure(slurm=SITE)
    task = user.write("task.yaml", "config: {slurm: {sbatch_options: {comment: mine, qos: low}}}\nrun: ls")
    flags = [
        "slurm.sbatch_options.qos=debug",
        "slurm.taurus.partition=big",
        user.write("c.yaml", "slurm: {account: a}"),
    ]
    done = sky("launch", task, "--infra", "slurm", "--dryrun", *(f"--config={flag}" for flag in flags))
    for directive in ('--qos="debug"', '--comment="mine"', "--exclusive", "--partition=big", "--account=a"):
        assert f"#SBATCH {directive}\n" in done.out, done.err
    assert "--partition=gpu" in sky("launch", task, "--infra", "slurm", "--dryrun").out


def test_config_flags_override_config_yaml_in_either_spelling(sky, user):
    user.configure(aws={"vpc": "old", "ssh_user": "me"})
    flags = ["aws.vpc_name=lab", "aws.subnets=[a, b]", "clusters.grace_period=1m"]
    assert sky("status", *(f"--config={flag}" for flag in flags)).code == 0
    found = read_aws_config()
    assert (found.vpc, found.subnets, found.ssh_user) == ("lab", ("a", "b"), "me")
    assert config.read_settings().grace_period == 60
    config.overrides.clear()
    assert config.read_settings().grace_period == 10


@pytest.mark.parametrize(
    ("flag", "code", "said"),
    [
        ("azure.storage_account=a", 0, "--config azure has no effect"),
        ("kubernetes.networking=nodeport", 0, "--config kubernetes.networking has no effect"),
        ("jobs.controller.resources.cpus=2", 0, "--config jobs.controller has no effect"),
        ("aws.no_such_key=1", 1, "unknown key 'no_such_key'"),
        ("aws.remote_identity=role", 1, "Set aws.instance_profile"),
        ("ssh.lab.hosts=[{ip: a, password: b}]", 1, "cannot give a password"),
        ("clusters.grace=2s", 1, "unknown key 'grace'"),
        ("aws=1", 1, "aws.KEY=VALUE"),
        ("aws.subnets=[a", 1, "not valid YAML"),
        ("missing.yaml", 1, "expected a file that exists"),
    ],
)
def test_a_config_flag_that_cannot_apply_is_named(sky, flag, code, said):
    done = sky("launch", "--infra", "aws", "--dryrun", "--config", flag, "--", "ls")
    assert done.code == code and said in done.err


def test_skypilots_settings_are_named_before_the_question_and_without_their_values(sky, user):
    theirs = {"aws": {"vpc_name": "hidden-1", "disk_encrypted": True}, "gcp": {"vpc_name": "x"}, "serve": {"a": 1}}
    user.write(".sky/config.yaml", yaml.safe_dump(theirs))
    for command in (["launch"], ["jobs", "launch"]):
        before, question, _ = sky(*command, "--infra", "aws", "--", "ls").err.partition("Pass -y")
        assert question and "aws.disk_encrypted, aws.vpc_name. Set aws.vpc in" in before
        assert "hidden-1" not in before and "gcp.vpc_name" not in before and "serve" not in before
    user.configure(aws={"vpc": "lab"})
    user.write(".sky.yaml", "allowed_clouds: [gcp]")
    said = sky("launch", "--infra", "aws", "--dryrun", "--", "ls").err
    assert "vpc" not in said and "aws.disk_encrypted" in said and "allowed_clouds" in said
    user.write(".sky.yaml", "a: [")
    done = sky("launch", "--infra", "aws", "--dryrun", "--", "ls")
    assert done.code == 0 and "cannot be checked" in done.err


def test_check_takes_several_places_and_goes_on_past_an_unknown_one(sky, user):
    for cloud in ("aws", "gcp"):
        user.stand_in(cloud, "check", [Diagnosis(cloud, "account", "ok", "fine")])
    assert sky("check", "aws", "gcp").code == 0
    done = sky("check", "aws", "nosuch", "gcp", "-o", "json")
    levels = [(line["infra"], line["level"]) for line in json.loads(done.out)]
    assert done.code == 1 and levels == [("aws", "ok"), ("nosuch", "error"), ("gcp", "ok")]


SLURM_FILE = """
Host north taurus  # Two names
    HostName login.north
    Port 2222
    IdentityFile /keys/north
    ProxyCommand ssh -W %h:%p gate
Host south
    HostName login.south
    ProxyJump gate
Host *
    User me
"""


def test_the_sites_of_skypilots_slurm_file_come_after_our_own(sky, user):
    user.write(".slurm/config", SLURM_FILE)
    assert "slurm/north or slurm/taurus or slurm/south" in sky("launch", "--infra", "slurm", "--dryrun").err
    user.configure(slurm=SITE)
    logins = {name: site.host.login for name, site in sites_named(Slurm(), None).items()}
    proxy = "ssh -W login.north:2222 gate"
    assert logins == {
        "taurus": Login("login1", "me"),
        "north": Login("login.north", "me", 2222, "/keys/north", proxy_command=proxy),
        "south": Login("login.south", "me", proxy_jump="gate"),
    }
    assert f"-oProxyCommand={proxy}" in SshCommand(logins["north"], "ssh").argv()
    assert look_up(logins["north"]).proxy_command == proxy
    assert "slurm/taurus" in sky("launch", "--infra", "slurm", "--dryrun").out
    assert "--partition=big" in sky("launch", "--infra", "slurm/south/big", "--dryrun").out
    user.write(".slurm/config", "Host north\nPort many")
    assert "Cannot read ~/.slurm/config" in sky("launch", "--infra", "slurm/north", "--dryrun").err


@pytest.fixture
def managed_jobs(user, monkeypatch):
    """Job 1 is a pipeline that failed in its second task, 2 succeeded a week ago under an older controller, 3 waits."""
    tasks = tuple(Task(name=name) for name in ("prepare", "train", "report"))
    order = Order(
        token="t", tasks=tasks, folder=str(user.folder), may_pay=False, max_cost=None, environment={}, config=""
    )
    journal = Journal(order, 1, str(user.folder))
    for changes in (
        {"job_on_cluster": 1, "cluster_info": {"infra": "ssh/lab"}, "status": ManagedStatus.RUNNING},
        {"recoveries": 2},
        {"task": 1, "is_releasing": True, "status": ManagedStatus.STARTING},
        {"is_releasing": False, "cluster_info": {"infra": "aws/us-east-1"}, "status": ManagedStatus.RUNNING},
        {"status": ManagedStatus.FAILED, "ended_at": time.time()},
    ):
        journal.record(**changes)
    older = Progress(status=ManagedStatus.SUCCEEDED, task=2, tasks=2)
    jobs = [
        _managed_job(job(3, JobStatus.PENDING, name="new", submitted_at=time.time()), Progress()),
        _managed_job(job(2, JobStatus.SUCCEEDED, name="old", submitted_at=time.time() - 7 * 86400), older),
        _managed_job(job(1, JobStatus.SUCCEEDED, name="all", submitted_at=time.time()), journal.state),
    ]
    monkeypatch.setattr(managed, "list_managed", lambda _: jobs)


def test_a_pipeline_has_a_row_for_each_task(sky, managed_jobs):
    rows = {line.split()[0]: line.split() for line in sky("jobs", "queue").out.splitlines()[1:]}
    assert list(rows) == ["3", "2", "2.1", "2.2", "1", "1.1", "1.2", "1.3"]
    assert rows["1.1"][1:] == ["prepare", "-", "0s", "ssh/lab", "2", "SUCCEEDED", "-"]
    assert rows["1.2"][1:] == ["train", "-", "0s", "aws/us-east-1", "0", "FAILED", "-"]
    assert rows["1.3"][1:] == ["report", "-", "-", "-", "0", "CANCELLED", "-"]


@pytest.mark.parametrize(
    ("flags", "job_ids"),
    [
        ("-u -a", [3, 2, 1]),
        ("-s", [3]),
        ("-s FAILED,succeeded", [2, 1]),
        ("--status failed --status pending", [3, 1]),
        ("--since 2d", [3, 1]),
        ("--after 2001-01-01 --before 2001-01-02T10:30", []),
        ("--after 2001-01-01 -l 2", [3, 2]),
        ("--infra ssh", [1]),
        ("--infra aws/eu-west-1", []),
        ("--name o*", [2]),
    ],
)
def test_managed_jobs_are_filtered(sky, managed_jobs, flags, job_ids):
    assert [row["job_id"] for row in json.loads(sky("jobs", "queue", *flags.split(), "-o", "json").out)] == job_ids


@pytest.mark.parametrize(
    "flags", ["--status asleep", "--since soon", "--after noon", "--since 1h --after 2001-01-01", "7"]
)
def test_a_wrong_filter_is_a_usage_error(sky, managed_jobs, flags):
    assert sky("jobs", "queue", *flags.split()).code == 2
