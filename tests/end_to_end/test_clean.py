"""Freeing disk space on a cluster that goes on working."""

from tests.clusters import job_id_in


def test_clean_frees_what_has_ended_and_leaves_what_runs_waits_or_was_made(laptop, pair):
    def submit(version, *arguments):
        laptop.run(f"mkdir -p cleaned; echo {version} > cleaned/version; head -c 1M /dev/urandom > cleaned/data")
        return job_id_in(pair.exec("--workdir", "cleaned", "--gpus", "1080", *arguments))

    ended = submit("ended", "--", "seq 200000; echo weights > wanted.pt; echo weights > unwanted.pt")
    running = submit("running", "-d", "--", "seq 200000; until [ -e ~/cleaned ]; do sleep 0.1; done; cat version")
    waiting = submit("waiting", "-d", "--", "cat version")
    submit("latest", "-d", "--", "true")
    pair.wait_for_output(running, "200000")

    planned = laptop.sky_json("clean", "pair", "--dryrun")
    assert pair.log(ended).startswith("1\n2\n")
    refused = laptop.sky("clean", "pair", "-y", "--results", "*", check=False)
    assert refused.returncode and "has unfinished jobs" in refused.stderr
    freed = laptop.sky_json("clean", "pair")
    amounts = {(row["hosts"][0], row["kind"]): row["freed_bytes"] for row in freed}
    assert amounts == {(row["hosts"][0], row["kind"]): row["freed_bytes"] for row in planned}
    assert all(amounts[host, kind] >= 1 << 20 for host in ("left", "right") for kind in ("logs", "snapshots"))
    assert pair.log(ended).startswith("sky: `sky clean` deleted") and pair.log(ended).endswith("199999\n200000\n")

    pair.hosts[1].run("touch ~/cleaned")
    laptop.sky("wait", "pair")
    assert pair.log(running).split() == [*map(str, range(1, 200001)), "running"]
    assert pair.log(waiting) == "waiting\n"
    assert laptop.sky("clean", "pair", "--results", "unwanted.*", check=False).returncode == 1  # Nobody said yes.
    young = laptop.sky("clean", "pair", "-y", "--only", "results", "--results", "unwanted.*", "--older-than", "2h")
    assert "Nothing that matches --results is older than 2h" in young.stderr
    assert "FREED" in laptop.sky("clean", "pair", "-y", "--results", "unwanted.*").stdout
    assert pair.exec("--gpus", "1080", "--", "cat version; ls *wanted.pt").stdout == "latest\nwanted.pt\n"
