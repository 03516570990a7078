"""A request is adapted to what a site says that it has, and a node reports what it was really granted."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from sky.agent.allocation import granted_gpus
from sky.agent.layout import NodeFolder
from sky.agent.site_scripts import write_run_node
from sky.model.demand import Capacity, Demand
from sky.model.errors import SkyError
from sky.model.fit import why_never_fits
from sky.model.gpu_names import declared_gpus
from sky.model.gpus import Inventory
from sky.model.reporter import Reporter
from sky.model.resources import Accelerator
from sky.providers.batch.adapt import adapt
from sky.providers.batch.config import AllocationRequest
from sky.providers.batch.dialect import NodeGroup, SiteFacts
from sky.providers.batch.interface import SubmissionRefusedError
from sky.providers.slurm.api import site_in
from sky.remote.runtime import install
from tests.remote.runtime.support import facts_with

SITE = """
nodes|cpu|64|250000|(null)|(null)|c[1-9]
nodes|owners|64|250000|(null)|gpu:H100:8|o1
nodes|hopper|64|250000|(null)|gpu:nvidia_h100_80gb_hbm3:4|h[1-2]
nodes|ampere|64|250000|(null)|gpu:a100:4|a[1-2]
nodes|old|16|64000|ib,v100|gpu:2|v[1-2]
nodes|old|16|64000|ib,turing|gpu:2|t1
nodes|grace|72|1|(null)|gpu:gh200:1|g1
PartitionName=cpu Default=YES MaxTime=1-00:00:00 DefaultTime=01:00:00 TotalNodes=9 DefMemPerNode=UNLIMITED
PartitionName=owners AllowAccounts=lab Default=NO MaxTime=UNLIMITED DefaultTime=NONE
PartitionName=hopper Default=NO MaxTime=04:00:00 JobDefaults=DefMemPerGPU=60000
PartitionName=ampere Default=NO OverSubscribe=EXCLUSIVE
PartitionName=old Default=NO MaxNodes=2
PartitionName=grace Default=NO
DefMemPerCPU            = 256
cpu|aarch64|grace
cpu|x86_64|cpu,old
"""


def adapted(gpu_type=None, text=SITE, **request):
    gpus = {"gpus": 1, "gpu_type": gpu_type, "gpu_model": gpu_type.lower()} if gpu_type else {}
    return adapt(AllocationRequest(**{"num_nodes": 1, "cpus": 1} | gpus | request), site_in(text))


@pytest.mark.parametrize(
    ("asked", "spelling"),
    [
        ("H100", "H100"),
        ("H100", "nvidia_h100_80gb_hbm3"),
        ("A100-80GB", "a100_80"),
        ("A100-80GB", "NVIDIAA100_SXM4_80GB"),
        ("A100", "a100_80"),
        ("V100-32GB", "TeslaV100_SXM2_32GB"),
        ("V100-32GB", "v100-32"),
        ("A6000", "rtx_a6000"),
        ("RTXA6000", "NVIDIARTXA6000"),
        ("2080Ti", "geforce_rtx_2080_ti"),
        ("L40S", "l40s"),
        ("A100-3g.20gb", "a100_3g.20gb"),
        ("ampere", "Ampere"),
    ],
)
def test_a_type_is_found_among_the_sites_spellings(asked, spelling):
    others = ("a10", "a100_1g.5gb", "l40", "h200", "v100-16", "2080")
    nodes = tuple(NodeGroup(queue=None, names=model, model=model, gpus=4) for model in (*others, spelling))
    found = adapt(AllocationRequest(num_nodes=1, cpus=1, gpus=1, gpu_type=asked), SiteFacts(nodes=nodes))
    assert (found.request.gpu_model, found.warnings) == (spelling, ())


@pytest.mark.parametrize(
    ("asked", "more", "queue", "model", "feature", "warning"),
    [
        ("H100", {}, "hopper", "nvidia_h100_80gb_hbm3", None, "since the default, cpu, has no GPUs"),
        ("H100", {"gpus": 8}, "owners", "H100", None, "Partition owners is used"),
        ("H100", {"minutes": 300}, "owners", "H100", None, "Partition owners is used"),
        ("V100", {}, "old", None, "v100", "Partition old is used"),
        ("A100-80GB", {}, "ampere", "a100", None, "whether its a100 is A100-80GB"),
        ("T4", {"queue": "old"}, "old", None, None, "`gpu_constraints: {T4: FEATURE}`"),
    ],
)
def test_the_partition_that_can_run_the_job_is_chosen(asked, more, queue, model, feature, warning):
    found = adapted(asked, **more)
    assert (found.request.queue, found.request.gpu_model, found.request.gpu_constraint) == (queue, model, feature)
    assert warning in " ".join(found.warnings)


@pytest.mark.parametrize(
    ("asked", "more", "words"),
    [
        ("H200", {"queue": "hopper"}, r"hopper has no H200\. It has .*H100 \(nvidia_h100_80gb_hbm3\) in hopper"),
        ("H100", {"queue": "hopper", "minutes": 241}, "at most 240 minutes"),
        ("H100", {"queue": "hopper", "gpus": 5}, "at most 4 such GPUs"),
        ("V100", {"queue": "old", "num_nodes": 3}, "at most 2 of its nodes"),
        (None, {"cpus": 100}, "cpu has at most 64 CPUs"),
        ("H100", {"cpus": 100}, r"^(?!.*gpu_names).*hopper has at most 64 CPUs"),
        (None, {"queue": "old", "memory_mib": 64001}, r"at most 62\.5 GiB"),
        ("V100", {"text": "nodes|all|8|9000|(null)|(null)|n1"}, "`gpu_option: none`"),
    ],
)
def test_what_could_never_start_is_refused_with_the_limit(asked, more, words):
    with pytest.raises(SubmissionRefusedError, match=words):
        adapted(asked, **more)


def test_what_the_site_does_not_say_is_left_to_it():
    assert adapted("H100", queue="hopper", minutes=999, options={"qos": "long"}).request.minutes == 999
    assert adapted("H100", queue="unlisted").request.gpu_model == "h100"
    assert adapted("H100", text="").request.gpu_model == "h100"
    assert adapted("H100", queue="cpu", gpu_option="none").request.queue == "cpu"


@pytest.mark.parametrize(
    ("asked", "more", "total_mib"),
    [
        (None, {}, 1792),
        (None, {"cpus": 8}, None),
        (None, {"options": {"mem-per-cpu": "4G"}}, None),
        (None, {"options": {"mem-per-cpu": "300"}}, 1792),
        (None, {"text": f"{SITE}SBATCH_MEM_PER_NODE=8G"}, None),
        (None, {"memory_mib": 100}, 868),
        (None, {"memory_mib": 250000}, 250000),
        ("H100", {}, None),
        ("A100", {}, None),
        ("GH200", {"memory_mib": 4096}, None),
    ],
)
def test_memory_is_asked_for_only_where_the_default_leaves_too_little(asked, more, total_mib):
    assert adapted(asked, **more).request.total_memory_mib == total_mib


def test_the_wall_time_and_the_cpu_are_the_partitions():
    assert [adapted(asked).wall_minutes for asked in (None, "H100", "A100")] == [60, 240, None]
    assert [adapted(asked).cpu_types for asked in (None, "GH200")] == [("x86_64",), ("aarch64",)]


@given(st.sampled_from([None, "H100", "A100", "V100", "T4"]), st.integers(1, 9), st.integers(1, 80))
def test_adapting_changes_no_amount_and_picks_nodes_that_hold_it(asked, gpus, cpus):
    gpus *= bool(asked)
    try:
        request = adapted(asked, gpus=gpus, cpus=cpus).request
    except SubmissionRefusedError:
        return
    assert (request.gpus, request.cpus, request.num_nodes) == (gpus, cpus, 1)
    nodes = [group for group in site_in(SITE).nodes if group.queue == (request.queue or "cpu")]
    assert any(
        group.gpus >= gpus and group.cpus >= cpus and request.gpu_model in (None, group.model) for group in nodes
    )


def test_a_node_reports_the_true_type_and_still_serves_what_was_asked():
    found, asked = Inventory(declared_gpus({"H100": 4})), Accelerator(type="V100")
    (gpu,) = granted_gpus(found, {"CUDA_VISIBLE_DEVICES": "2"}, asked)
    assert gpu == structs.replace(found.gpus[2], granted_for="V100")
    fits = [not why_never_fits([Demand(name, 1)], 1, [Capacity(1, 1, (gpu,))]) for name in ("H100", "V100", "T4")]
    assert fits == [True, True, False]
    assert len(granted_gpus(found, {}, asked, takes_all=True)) == 4
    with pytest.raises(SkyError, match=r"no GPU that works\. The driver is not loaded"):
        granted_gpus(Inventory(problems=("The driver is not loaded.",)), {"CUDA_VISIBLE_DEVICES": "2"}, asked)


def test_nodes_with_another_cpu_get_a_runtime_that_the_login_node_does_not_run(monkeypatch):
    sent = []
    monkeypatch.delenv("SKY_PYTHON_ARCHIVE", raising=False)
    monkeypatch.setattr(install, "deliver", lambda transport, facts, layer, progress: sent.append(layer))
    python = install.install_for_other_cpu(None, facts_with(), "aarch64", Reporter())
    assert ["-aarch64-" in layer.name for layer in sent] == [True, True, False]
    assert {layer.check for layer in sent} == {("true",)}
    assert python.endswith(f"/{sent[-1].name}/bin/python")


@pytest.mark.parametrize("has_runtime", [True, False])
def test_run_node_takes_the_runtime_that_runs_or_names_the_setting(tmp_path, monkeypatch, has_runtime):
    scripts = {"python": 'echo "started $*"', "uname": "echo riscv64"}
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o700)
    head = NodeFolder(f"{tmp_path}/clusters/c/node-0")
    head.make()
    monkeypatch.setattr(sys, "executable", f"{tmp_path}/for-the-login-node")
    write_run_node(head, (f"{tmp_path}/python",) * has_runtime)
    path = {"PATH": f"{tmp_path}:{os.defpath}"}
    done = subprocess.run([f"{head.cluster}/run-node", "--rank", "1"], env=path, capture_output=True, text=True)
    if has_runtime:
        assert done.stdout.endswith(f"started -I -m sky.agent.allocation {head.cluster} --rank 1\n")
    else:
        assert (done.returncode, "cpu_type: riscv64" in done.stderr) == (1, True)
