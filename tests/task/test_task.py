import json
import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sky.model.errors import InvalidInputError
from sky.model.task import BucketMount, GitSource, Task
from sky.task.load import describe, load_task, load_tasks, require_runnable, task_warnings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, **flags):
        Path("t.yaml").write_text(text)
        return load_task("t.yaml", **flags)

    return load


def test_flags_alone_import_nothing_slow():
    script = (
        "import sys, msgspec; before = set(sys.modules)\n"
        "from sky.task.load import load_task, require_runnable\n"
        "require_runnable(load_task(None, run='true', gpus='1080:1', envs=['A=1']))\n"
        "print(*set(sys.modules) - before)"
    )
    imported = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert "sky.model.task" in imported
    assert not imported & {"yaml", "dotenv", "dataclasses", "pathlib", "difflib", "json"}


def test_flags_override_the_file(load, tmp_path):
    task = load(
        "name: a\nnum_nodes: 2\nworkdir: a\nsetup: s\nrun: r\n",
        name="b",
        num_nodes="3",
        workdir="$b",
        run=["echo", "a b"],
    )
    assert task == Task(name="b", num_nodes=3, workdir=f"{tmp_path}/$b", setup="s", run=("echo", "a b"))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.binary().map(lambda data: os.fsdecode(data.replace(b"\0", b"=$A\n"))))
def test_flag_values_arrive_unchanged(value):
    task = load_task(None, run=value, envs=[f"A={value}"], secrets=[f"B={value}"])
    assert (task.run, task.envs, task.secrets) == (value, {"A": value}, {"B": value})


def test_variables_come_from_the_file_then_the_env_file_then_flags(load, monkeypatch):
    monkeypatch.setenv("D", "exported")
    Path(".env").write_text("B=file\nC=file\nTOKEN=hunter2\n", encoding="utf-16")
    task = load(
        "envs: {A: 3.10, B: 1, C: 1, D: null, E: '', F: null}\nsecrets: {TOKEN: null, KEY: null}\n",
        env_file=".env",
        envs=["C=flag", "D"],
    )
    assert task.envs == {"A": "3.10", "B": "file", "C": "flag", "D": "exported", "E": ""}
    assert (task.secrets, task.unset) == ({"TOKEN": "hunter2"}, ("F", "KEY"))
    with pytest.raises(InvalidInputError, match=r"(?s)--env F=VALUE.*--secret KEY=VALUE"):
        require_runnable(task)


def test_secrets_are_never_shown(load):
    task = load("envs: {A: null}\nsecrets: {B: hunter2}\nworkdir: $B\n", secrets=["A=hunter2"])
    assert task.secrets == {"A": "hunter2", "B": "hunter2"}
    assert "hunter2" not in f"{task!r} {task} {json.dumps(describe(task))} {task_warnings(task)}"


@pytest.mark.parametrize(
    "secrets",
    ["A=hunter2", "{A=hunter2}", "{A:hunter2}", "{A: [hunter2]}", "{A: *hunter2}", "{A: !hunter2 }"],
)
def test_errors_in_a_file_do_not_echo_secrets(load, secrets):
    with pytest.raises(InvalidInputError, match=r"t\.yaml:1: ") as caught:
        load(f"secrets: {secrets}\n")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("typed", ["hunter2", "A:hunter2", "=hunter2", "A=hunter2\0"])
def test_errors_in_a_flag_do_not_echo_secrets(typed):
    with pytest.raises(InvalidInputError, match=r"^--secret") as caught:
        load_task(None, secrets=[typed])
    assert "hunter2" not in str(caught.value)


def test_mounts(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    task = load(
        """
        envs: {D: my données, STORE: S3}
        workdir: {url: "https://example.invalid/r.git", ref: 1.10}
        file_mounts:
          ~/${D}: ../$D
          key: ~/.ssh/key
          /copied: s3://b/k
          /mounted: {source: "gs://b", mode: mount_cached}
          /made: {name: n, source: [a, b], store: $STORE, persistent: False}
        run: echo $D
        """
    )
    assert task.workdir == GitSource(url="https://example.invalid/r.git", ref="1.10")
    assert task.file_mounts == {"~/my données": f"{tmp_path.parent}/my données", "key": "/home/me/.ssh/key"}
    assert task.bucket_mounts == {
        "/copied": BucketMount(source="s3://b/k", mode="COPY"),
        "/mounted": BucketMount(source="gs://b", mode="MOUNT_CACHED"),
        "/made": BucketMount(name="n", uploads=(f"{tmp_path}/a", f"{tmp_path}/b"), store="s3", persistent=False),
    }
    assert task.run == "echo $D"
    assert msgspec.json.decode(msgspec.json.encode(task), type=Task) == task


def test_a_variable_in_resources_needs_a_value_only_to_run(load):
    text = "resources: {accelerators: $GPU}\nnum_nodes: ${N}\n"
    assert load(text).unset == ("GPU", "N")
    task = load(text, envs=["GPU=1080:2", "N=3"])
    assert (str(task.resources[0].accelerator), task.num_nodes, task.unset) == ("1080:2", 3, ())
    assert load(text, gpus="T4", num_nodes=1).unset == ()


def test_an_empty_variable_never_mounts_the_current_folder(load):
    with pytest.raises(InvalidInputError, match="DATA has no value"):
        require_runnable(load("envs: {DATA: ''}\nfile_mounts: {/data: $DATA}\n"))


def test_local_sources_are_needed_only_to_run(load):
    task = load("workdir: code\nfile_mounts: {/data: data}\n")
    assert task_warnings(task) == []
    with pytest.raises(InvalidInputError, match=r"(?s)code does not exist.*source of /data"):
        require_runnable(task)
    Path("code").mkdir()
    Path("data").touch()
    require_runnable(task)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("service: {replicas: 2}", "service"),
        ("volume_mounts: [{path: /v}]", "volume_mounts"),
        ("secrets: ['secrets:TOKEN']", "secrets as a list"),
        ("resources: {image_id: {docker: ubuntu, us-east-1: ami-1}}", "docker:"),
        ("resources: {accelerators: tpu-v4-8}", "tpu-v4-8"),
        ("resources: {accelerators: 32GB+}", "32GB+"),
        ("resources: {any_of: [{cpus: 1}, {cpus: 2}], accelerator_args: {a: b}}", "accelerator_args"),
        ("resources: {autostop: {hook: sync}}", "autostop.hook"),
        ("file_mounts: {/d: {name: b, config: {a: b}}}", "config"),
    ],
)
def test_what_cannot_be_honoured_warns_and_then_refuses(load, text, key):
    task = load(f"run: x\n{text}\n")
    [warning] = task_warnings(task)
    assert warning.startswith("t.yaml:2: ") and key in warning
    with pytest.raises(InvalidInputError, match=re.escape(warning)):
        require_runnable(task)


def test_a_flag_drops_what_cannot_be_honoured(load):
    task = load("resources: {image_id: 'docker:a', accelerators: tpu-v4-8}", image_id="none", gpus="T4")
    assert (task.unsupported, task.resources[0].image_id) == ((), None)


def test_config_is_plain_text_under_either_spelling(load):
    for text in ("config: {s: {time: 1:00:00}}", "experimental: {config_overrides: {s: {time: 1:00:00}}}"):
        assert load(text).config == {"s": {"time": "1:00:00"}}


def test_pipelines(load):
    with pytest.raises(InvalidInputError, match="holds 2 tasks"):
        load("name: both\n---\nname: a\nrun: x\n---\nname: b\nrun: y\n---\n")
    pipeline = load_tasks("t.yaml", envs=["A=1"])
    assert pipeline.name == "both"
    assert [(task.name, task.envs) for task in pipeline.tasks] == [("a", {"A": "1"}), ("b", {"A": "1"})]
    assert load("name: only\n---\nrun: x\n") == Task(name="only", run="x")
    assert load("execution: parallel\n---\nrun: x\n").unsupported[0].key == "execution"


def test_describe(load):
    task = load("name: n\nresources: {accelerators: [1080:1, 2], cpus: 4+}\nenvs: {A: no}\nrun: x\n")
    described = json.loads(json.dumps(describe(task)))
    assert {key: described[key] for key in ("name", "num_nodes", "envs", "run", "resources")} == {
        "name": "n",
        "num_nodes": 1,
        "envs": {"A": "no"},
        "run": "x",
        "resources": [
            {"accelerators": {"1080": 1}, "cpus": "4+"},
            {"accelerators": {"any": 2}, "cpus": "4+"},
        ],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "holds no task"),
        ("echo hi", "expected `key: value` lines"),
        ("run: x\nEnvs: {}", "t.yaml:2: unknown key 'Envs'; did you mean 'envs'"),
        ("accelerators: T4", "belongs under `resources:`"),
        ("run: [a, b]", "expected shell text"),
        ("num_nodes: 0", "1 or more"),
        ("workdir: ''", "empty"),
        ("workdir: {ref: main}", "'url' is missing"),
        ("file_mounts: {/a: x, /a/: y}", "mounted twice"),
        ("file_mounts: {/a: {source: x}}", "needs a name"),
        ("file_mounts: {/a: }", "found nothing"),
        pytest.param(f"envs: {{A: {'x' * 2000}}}\nworkdir: {'$A' * 2000}", "limit", id="expansion"),
    ],
)
def test_errors(load, text, message):
    with pytest.raises(InvalidInputError, match=message):
        load(text)


def test_a_missing_file(tmp_path):
    with pytest.raises(InvalidInputError, match=r"cannot read .*no\.yaml: No such file"):
        load_task(str(tmp_path / "no.yaml"))


def documented_tasks():
    return re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/reference/tasks.md").read_text())


def test_the_documented_tasks_load(load):
    assert [load(text).unsupported for text in documented_tasks()] == [(), ()]


DAMAGE = st.sampled_from([*"{}[]:,-&*!|>'\"\t\n#$?\0", "", "null", "- a", "{a: b}", "[[]]", "<<", "---", "0"])


@settings(
    derandomize=True,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.data())
def test_a_damaged_file_gives_a_task_or_an_error_with_its_name(load, data):
    tokens = re.split(r"(\s+)", data.draw(st.sampled_from(documented_tasks())))
    for _ in range(data.draw(st.integers(1, 3))):
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(DAMAGE)
    try:
        task = load("".join(tokens))
    except InvalidInputError as error:
        assert str(error).startswith("t.yaml")
    else:
        assert json.loads(json.dumps(describe(task)))["resources"]
