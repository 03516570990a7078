"""What a submission holds, and what the user is told of its task."""

import os
import subprocess
import sys
import time

import msgspec
import pytest
from msgspec import structs

from sky.model.cluster import Login
from sky.model.errors import InvalidInputError
from sky.model.resources import Autostop
from sky.model.task import Task
from sky.operations.jobs.notices import tell_of_exec, tell_of_launch, tell_of_managed, tell_of_reuse, tell_of_task
from sky.operations.jobs.submit import for_cluster, pack_task
from sky.task.load import load_task
from sky.task.mistakes import likely_mistakes
from sky.task.options import Launching, Queueing
from tests.model.support import cluster_on
from tests.planning.support import AWS, RecordingReporter

REMOTE = Login(host="gpu1")


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("SKY_HOME", str(tmp_path))
    return tmp_path / "config.yaml"


def heard_from(tell, *arguments):
    heard = RecordingReporter()
    tell(*arguments, heard)
    return heard.said


def packed(task=None, reporter=None, **queueing):
    task = task or Task(run="true")
    return pack_task(task, Queueing(**queueing), reporter or RecordingReporter(), with_setup=True, with_mounts=True)


def test_the_command_is_kept_only_when_its_script_holds_more():
    assert packed(Task(run="python a.py", conda="ml")).request.spec.command == b"python a.py"
    assert packed(Task(run="python a.py")).request.spec.command is None


def test_config_gives_defaults_and_an_edit_applies_at_once(config):
    config.write_text("clusters: {grace_period: 2m, log_limit: 5MB}")
    time.sleep(0.04)  # Fresher files are never trusted to the cache.
    spec = packed().request.spec
    assert (spec.grace_seconds, spec.log_limit) == (120, 5 << 20)
    assert packed(grace_period=0).request.spec.grace_seconds == 0
    script = "import sys; from sky.state.config import *; print(read_settings().log_limit, 'yaml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{5 << 20} False\n"
    config.write_text("clusters: {grace_period: 3m, log_limit: 5MB}")
    assert packed().request.spec.grace_seconds == 180


@pytest.mark.parametrize(
    "text", ["log_limit: 1000000", "log_limit: 0MB", "grace_period: soon", "grace_period: 9d", "["]
)
def test_a_mistake_in_config_is_named_and_the_job_still_goes(config, text):
    config.write_text(f"clusters: {{{text}}}")
    heard = RecordingReporter()
    assert packed(reporter=heard).request.spec.grace_seconds == 10
    [warning] = heard.said
    assert "config.yaml" in warning and "default" in warning


def test_only_a_cluster_on_this_machine_gets_the_shell(monkeypatch):
    monkeypatch.setenv("MINE", "1")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    prepared = packed()
    before = os.umask(0o027)
    shell = for_cluster(prepared.request, cluster_on("local"), RecordingReporter()).shell
    assert os.umask(before) == shell.umask == 0o027 and shell.variables == dict(os.environb)
    at_site = for_cluster(
        prepared.request, cluster_on("slurm/a", in_allocation=True), RecordingReporter()
    ).shell.variables
    assert b"MINE" in at_site and b"SLURM_JOB_ID" not in at_site
    assert for_cluster(prepared.request, cluster_on("ssh/lab", REMOTE), RecordingReporter()).shell is None
    assert (
        for_cluster(prepared.with_spec(is_controller=True).request, cluster_on("local"), RecordingReporter()).shell
        is None
    )


def test_release_1_gets_no_new_field_and_the_user_hears_what_they_lose(config):
    old = cluster_on("local", revision=1)
    prepared = packed(Task(run="true", conda="ml")).with_spec(git_commit="abc", git_dirty=False)
    assert heard_from(for_cluster, prepared.request, old) == []
    asking = prepared.with_spec(grace_seconds=60, force_setup=True, log_limit=1 << 20, rerun_of=3).request
    sent = msgspec.to_builtins(for_cluster(asking, old, RecordingReporter()))
    assert sent.get("shell") is None
    assert sent["spec"].keys() == {"submission", "user", "script", "demands"}
    [warning] = heard_from(for_cluster, asking, old)
    assert "grace period" in warning and "--force-setup" in warning and "`sky stop c` and `sky start c`" in warning
    config.write_text("clusters: {log_limit: 1MB}")
    assert [len(heard_from(for_cluster, packed().request, old)) for _ in range(2)] == [1, 0]


def test_an_empty_file_of_variables_is_named(tmp_path):
    (tmp_path / "empty.env").write_text("# nothing yet\n")
    [line] = heard_from(tell_of_task, load_task(run="a", env_file=str(tmp_path / "empty.env")), Queueing(), None)
    assert "empty.env holds no variable" in line


def test_forcing_and_skipping_setup_contradict():
    with pytest.raises(InvalidInputError, match="only one"):
        Launching(setup=False, force_setup=True)


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        *(
            (["echo", "a", word, "b"], word)
            for word in ("&&", "||", "|", ";", ">", ">>", "<", "2>&1", "&", ">/dev/null")
        ),
        (["echo", "$SKY_NODE_RANK"], "$SKY_NODE_RANK"),
        (["python", "a.py", "--lr=${lr}"], "$lr"),
        (["bash", "a.sh", "$HOME"], "$HOME"),
        (["bash", "-c", "a", "&&", "b"], "&&"),
        (["A=1", "python", "a.py"], "A="),
        (["bash", "-lc", "echo $HOME && b > c"], None),
        (["python", "-c", "a = 1; print('$A', a > 0)"], None),
        (["awk", "{print $NF}", "f"], None),
        (["find", ".", "-exec", "rm", "{}", ";"], None),
        (["pip", "install", "ray>=2", "--price=$5"], None),
    ],
)
def test_shell_syntax_among_several_words_gets_a_hint(argv, named):
    found = [mistake.message for mistake in likely_mistakes(Task(run=tuple(argv)), ["lr"])]
    assert [f"`{named}`" in message for message in found] == [True] * (named is not None)


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("HF_TOKEN", "abc123", True),
        ("WANDB_API_KEY", "abc123", True),
        ("AWS_SECRET_ACCESS_KEY", "/abc+123", True),
        ("db_password", "hunter2", True),
        ("ANYTHING", "hf_" + "x" * 30, True),
        ("DATABASE_URL", "postgres://me:hunter2@db/x", True),
        ("HF_TOKEN", "", False),
        ("MAX_TOKENS", "100000", False),
        ("TOKENIZER", "gpt2", False),
        ("EOS_TOKEN", "[END]", False),
        ("USE_AUTH_TOKEN", "true", False),
        ("SSH_PRIVATE_KEY", "~/.ssh/key", False),
        ("URL", "http://db:8080/x", False),
    ],
)
def test_a_secret_in_a_plain_variable_is_named_once_without_its_value(name, value, is_secret):
    task, cluster = Task(run="true", envs={name: value}), cluster_on("local")
    said = heard_from(tell_of_task, task, Queueing(), cluster)
    assert [f"--secret {name}" in line and value not in line for line in said] == [True] * is_secret
    assert heard_from(tell_of_task, task, Queueing(), cluster) == []
    assert list(likely_mistakes(Task(run="true", secrets={name: value}))) == []


def test_a_secret_in_a_command_and_a_variable_that_sky_sets_are_named():
    task = Task(run=f"HF_TOKEN=hf_{'x' * 30} python a.py", envs={"CUDA_VISIBLE_DEVICES": "1"})
    secret, overridden = heard_from(tell_of_task, task, Queueing(), None)
    assert "--secret" in secret and "xxx" not in secret and "CUDA_VISIBLE_DEVICES" in overridden


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("infra", "slurm/nosuch"),
        ("cloud", "aws"),
        ("region", "us-east-1"),
        ("zone", "us-east-1a"),
        ("instance_type", "p3.2xlarge"),
        ("use_spot", True),
        ("image_id", "ami-1"),
        ("disk_size", 500),
        ("disk_tier", "high"),
        ("disk_iops", 5000),
        ("disk_throughput", 500),
        ("network_tier", "best"),
        ("ports", 8080),
        ("walltime", "2h"),
    ],
)
@pytest.mark.parametrize("tell", [tell_of_exec, tell_of_reuse])
def test_a_key_without_effect_is_named_once_and_a_flag_each_time(tell, flag, value):
    task, cluster = load_task(run="true", **{flag: value}), cluster_on("ssh/lab")
    if flag in ("infra", "cloud") and tell is tell_of_reuse:
        with pytest.raises(InvalidInputError, match=value):
            heard_from(tell, task, cluster, ())
        return
    [line] = heard_from(tell, task, cluster, ())
    assert (value if flag in ("infra", "cloud") else flag) in line
    assert heard_from(tell, task, cluster, ()) == []
    assert heard_from(tell, task, cluster, {flag}) == [line]


def test_exec_is_silent_about_what_the_cluster_has():
    cluster = cluster_on(
        "aws/us-east-1/us-east-1a", machine=next(one for one in AWS if one.instance_type == "m6i.large")
    )
    task = load_task(
        run="true", region="us-east-1", instance_type="m6i.large", use_spot=False, max_hourly_cost=1, cpus=2
    )
    assert heard_from(tell_of_exec, task, cluster, {"region", "instance_type"}) == []
    [line] = heard_from(tell_of_exec, load_task(run="true", max_hourly_cost=0.01), cluster, ())
    assert "max_hourly_cost" in line


def test_exec_says_again_that_it_leaves_out_setup_only_when_that_changes():
    cluster = cluster_on("local")
    assert [len(heard_from(tell_of_exec, Task(run="a", setup=setup), cluster, ())) for setup in "xxy"] == [1, 0, 1]


@pytest.mark.parametrize(
    ("task", "launching", "queueing", "named"),
    [
        (Task(run="a"), Launching(force_setup=True), Queueing(), "--force-setup"),
        (Task(run="a"), Launching(retry_until_up=True), Queueing(), "--retry-until-up"),
        (Task(run="a", config={"slurm": {"account": "x"}}), Launching(), Queueing(), "config.slurm"),
        (Task(envs={"A": "1"}), Launching(), Queueing(retries=2), "variables, --retries"),
        (Task(setup="a"), Launching(), Queueing(time_limit=5), "--time-limit"),
    ],
)
def test_launch_names_what_it_does_not_use(task, launching, queueing, named):
    [line] = heard_from(tell_of_launch, task, launching, queueing, cluster_on("ssh/lab").offer, None)
    assert named in line


def test_a_managed_job_names_what_it_does_not_use():
    task = load_task(run="a", job_recovery="failovr", walltime="1h")
    task = structs.replace(task, resources=(structs.replace(task.resources[0], autostop=Autostop()),))
    offer = cluster_on("aws/us-east-1", machine=AWS[3], request=task.resources[0]).offer
    autostop, strategy, walltime = heard_from(tell_of_managed, task, offer)
    assert "autostop" in autostop and "FAILOVR" in strategy and "walltime" in walltime


@pytest.mark.parametrize(
    ("script", "warnings", "rest"),
    [
        ("{ echo a; touch $F.sent; } | { until [ -e $F.sent ]; do sleep 0.01; done; check; check; cat; }", 1, "a\n"),
        ("echo a > $F; { check; cat; } < $F", 1, "a\n"),
        ("seq 2 > $F; { read; check; cat; } < $F", 0, "2\n"),
        ("mkfifo $F; check <> $F; check < /dev/null; check <&-", 0, ""),
    ],
)
def test_unread_input_is_named_and_left_for_the_next_command(tmp_path, script, warnings, rest):
    code = "from sky.cli.task_options import warn_of_unread_input as warn; warn('one')"
    text = f'F={tmp_path}/input; check() {{ {sys.executable} -c "{code}"; }}; {script}'
    done = subprocess.run(["bash", "-c", text], capture_output=True, text=True, timeout=60)
    assert (len(done.stderr.splitlines()), done.stdout) == (warnings, rest)


def test_a_controller_exits_rather_than_load_another_version(tmp_path):
    code = (
        "import os, sys; from sky.state import upgrade; upgrade.__file__ = sys.argv[1]; upgrade.exit_on_upgrade();"
        "import sky.model.units; print('same', flush=True); os.unlink(sys.argv[1]);"
        "import sky.model.jobs; print('mixed')"
    )
    (tmp_path / "installed").touch()
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "installed"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (1, "same\n", "")


def test_a_files_commands_and_variables_are_sent_as_utf_8_in_any_locale(config, tmp_path):
    config.write_text("clusters: {on_end: echo fertig ✅}", encoding="utf-8")
    text = "setup: echo é\nrun: echo ✅\nconda: é\nenvs: {A: é}\nsecrets: {B: ✅}"
    (tmp_path / "task.yaml").write_text(text, encoding="utf-8")
    script = """if True:
        import sys
        from sky.model.reporter import Reporter
        from sky.operations.jobs.submit import pack_task
        from sky.task.load import load_task
        from sky.task.options import Queueing
        sent = pack_task(load_task(sys.argv[1]), Queueing(), Reporter(), with_setup=True, with_mounts=True).request
        spec = sent.spec
        parts = [spec.setup.split()[-1], spec.command, spec.on_end, spec.envs[b"A"], sent.secrets[b"B"]]
        sys.stdout.buffer.write(b"|".join(parts))
    """
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    sent = subprocess.check_output([sys.executable, "-c", script, tmp_path / "task.yaml"], env=ascii_locale)
    assert sent.decode() == "é|echo ✅|echo fertig ✅|é|✅"
