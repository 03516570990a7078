"""What a job ran, running it again, and reading many jobs at once."""

import json
import re
import shlex

from tests.clusters import Cluster, job_id_in
from tests.end_to_end.test_habits import on_a_terminal

COMMIT = "git add . && git -c user.name=t -c user.email=t@t commit -qm message && git rev-parse HEAD"


def test_a_record_says_what_ran_and_a_rerun_repeats_it(laptop, pair):
    commit = laptop.run(f"git init -q recorded && cd recorded && echo old > version && {COMMIT}").stdout.strip()
    argv = ["sh", "-c", "cat version; echo SKY_METRIC loss=$n; mkdir ~/tried-$SKY_JOB_ID && exit 3; true"]
    flags = ["--workdir", "recorded", "--gpus", "1080", "--retries", "1", "--sweep", "n=1,2", "--env", "A=b c"]
    first = job_id_in(pair.exec(*flags, "--secret", "KEY=s3cret-value", "--", *argv, env={"USER": "first"}))
    record = laptop.sky_json("show", "pair", str(first + 1))
    expected = {
        "command": shlex.join(argv),
        "envs": {"A": "b c", "n": "2"},
        "secret_names": ["KEY"],
        "user": "first",
        "hosts": ["right"],
        "gpus": ["right:0 (1080)"],
        "git_commit": commit,
        "git_dirty": False,
        "end_reason": "succeeded",
        "metrics": {"loss": 2},
    }
    assert {key: record[key] for key in expected} == expected
    assert [attempt["exit_code"] for attempt in record["attempts"]] == [3, 0] and record["usage"]["peak_memory_mib"]
    shown = laptop.sky("show", "pair", str(first + 1)).stdout
    assert all(text in shown for text in (commit, "A='b c'", "exited with code 3", f"--job {first + 1} --code"))
    assert "s3cret-value" not in shown + json.dumps(record)

    laptop.run(f"cd recorded && echo new > version && {COMMIT}")
    pair.exec("--workdir", "recorded", "--", "true")
    rerun = laptop.sky("rerun", "pair", str(first + 1), "--only", "--secret", "KEY=k", env={"USER": "second"})
    assert rerun.stdout.startswith("old\nSKY_METRIC loss=2\n")
    again = laptop.sky_json("show", "pair", str(job_id_in(rerun)))
    assert {key: again[key] for key in expected} == expected | {"user": "second"}
    plain = pair.exec("--", "cat version")
    assert plain.stdout == "new\n"  # The rerun's code did not become the cluster's latest.
    assert laptop.sky("rerun", "pair", str(job_id_in(plain))).stdout == "new\n"


def test_a_rerun_repeats_setup_that_never_finished_and_names_what_it_leaves_out(laptop, thomas):
    laptop.write("~/mounted/file", "mounted\n")
    task = "file_mounts: {~/for-rerun: mounted}\nsetup: test -e ~/setup-works\nrun: cat ~/for-rerun/file\n"
    laptop.write("~/rerun.yaml", task)
    broken = job_id_in(thomas.launch("rerun.yaml", check=False))
    thomas.head.run("touch setup-works; rm -r for-rerun")
    repaired = laptop.sky("rerun", "thomas", str(broken))
    assert repaired.stdout == "mounted\n"
    assert "leaves out its setup and mounts" in laptop.sky("rerun", "thomas", str(job_id_in(repaired))).stderr
    orphan = thomas.submit("--after", str(broken), "--", "true")
    assert f"does not wait for job {broken}" in laptop.sky("rerun", "thomas", str(orphan)).stderr


def test_a_sweep_is_ranked_and_its_logs_are_followed_together(laptop, thomas):
    name = "a-sweep-with-a-name-that-is-far-too-long-for-its-column"
    gate = "until [ -e ~/go-ranked ]; do sleep 0.05; done"
    script = f'echo began; {gate}; [ $x != bad ] || exit 1; printf "SKY_METRIC val_loss=$x"'
    first = thomas.submit("-n", name, "--cpus", "0.1", "--sweep", "x=10,bad,9", "--", script)
    ids = [first, first + 1, first + 2]
    with laptop.sky_popen("logs", "thomas", name) as follower:
        assert {follower.stdout.readline() for _ in ids} == {f"(job {job}) began\n" for job in ids}
        thomas.head.write("~/go-ranked", "")
        last_lines = [f"(job {first}) SKY_METRIC val_loss=10", f"(job {first + 2}) SKY_METRIC val_loss=9"]
        assert set(follower.stdout.read().splitlines()) == set(last_lines) and follower.wait() == 100
    assert laptop.sky("logs", "thomas", str(first), str(first + 2), "--tail", "1").stdout.splitlines() == last_lines
    states = laptop.sky("logs", "thomas", "-g", str(first), "--status", check=False)
    assert re.findall(r"Job \d+ (\w+)", states.stdout) == ["SUCCEEDED", "FAILED", "SUCCEEDED"]
    folders = laptop.sky("logs", "thomas", "-g", str(first), "-s").stdout.split()
    assert laptop.run(["cat", f"{folders[1]}/1.0.log"]).stdout == "began\n" and len(folders) == 3

    ranked = [line.split()[:4] for line in laptop.sky("queue", "thomas", "-g", str(first)).stdout.splitlines()[2:]]
    assert [row[1:] for row in ranked] == [["9", "9", "thomas"], ["10", "10", "thomas"], ["bad", "-", "thomas"]]
    assert [job["point"] for job in laptop.sky_json("queue", "thomas", "-g", str(first), "-l", "1")] == [{"x": "9"}]
    assert len(laptop.sky("queue", "thomas", "-g", str(first), "--limit", "2").stdout.splitlines()) == 4
    [failed] = laptop.sky_json("queue", "thomas", "--name", "a-sweep*", "--status", "failed")
    assert (failed["job_id"], failed["hosts"], failed["end_reason"]) == (first + 1, ["thomas"], "exit_code")
    drawn = re.sub(r"\x1b\[\d+m", "", on_a_terminal(laptop, "queue", "thomas", "-n", name, columns=80))
    [row] = drawn.splitlines()[2:]
    assert row.startswith(f"{first}-{first + 2}") and "thomas" in row and len(row) <= 80


def test_history_outlives_a_stop_an_end_and_the_reuse_of_the_name(bed):
    with bed.add_client("archivist", runs_jobs=True) as client:
        cluster = Cluster(client, "reused")
        cluster.launch("--infra", "local", "--env", "A=1", "--", "echo first life | tee result; echo SKY_METRIC a=1")
        cluster.exec("--", "true")
        record = client.sky_json("show", "reused", "1")
        assert record["metrics"] == {"a": 1} and len(record["attempts"]) == 1
        for ending in ("stop", "down"):
            client.sky(ending, "-y", "reused")
            assert client.sky_json("show", "reused", "1") == record
        cluster.launch("--infra", "local", "--", "echo second life")

        live, ended = client.sky_json("history")
        earlier = ended["cluster"]
        assert (live["cluster"], ended["jobs"]) == ("reused", 2) and earlier.startswith("reused@")
        assert earlier in client.sky("queue", "reused").stderr
        assert earlier in client.sky("logs", "reused", "2", check=False).stderr
        assert client.sky_json("show", earlier, "1") == record | {"cluster": earlier}
        assert client.sky("logs", earlier, "1").stdout.startswith("first life\n")
        assert [job["job_id"] for job in client.sky_json("queue", earlier)] == [2, 1]
        client.sky("cp", f"{earlier}:result", "copied")
        assert client.run("cat copied").stdout == "first life\n"
        client.sky("down", "-y", "--delete-files", earlier, check=False)
        assert cluster.exec("--", "echo unharmed").stdout == "unharmed\n"
