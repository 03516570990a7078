"""What the command line says to common slips, in this process."""

import pytest
from msgspec import structs

from sky.model.cluster import Cluster, Offer
from sky.model.states import ClusterStatus
from sky.operations.clusters import recover
from sky.operations.jobs.notices import unmet_keys
from sky.providers.base import keys_without_effect, why_it_needs_a_cloud
from sky.task.load import load_task
from tests.cli.test_skypilot_habits import sky, user  # noqa: F401
from tests.planning.conftest import home, stocked  # noqa: F401

ON_A_POOL = Cluster(
    launched_at=0,
    id="lab-1",
    name="lab",
    status=ClusterStatus.UP,
    offer=Offer(infra="ssh/lab", nodes=(), details={"user": "shared"}),
)


def test_an_image_without_its_prefix_is_met_with_the_prefix():
    task = load_task(image_id="ubuntu:22.04")
    [asked] = task.resources
    said = keys_without_effect(asked), why_it_needs_a_cloud(asked), unmet_keys(asked, task, ON_A_POOL)["image_id"]
    assert all("docker:IMAGE" in text for text in said), said


def test_a_job_name_in_place_of_an_id_is_called_that(sky):  # noqa: F811
    assert "'train' is not a valid job id" in sky("ssh", "lab", "--job", "train").err


def test_an_empty_storage_list_speaks_only_for_this_client(sky):  # noqa: F811
    assert "from this client" in sky("storage", "ls").err


def test_recover_on_a_new_laptop_says_how_to_name_the_hosts(sky, monkeypatch):  # noqa: F811
    monkeypatch.setattr(recover, "_is_worth_asking", lambda name: name == "runpod")
    monkeypatch.delenv("RUNPOD_API_KEY", raising=False)
    assert "sky hosts add" in sky("recover").err


@pytest.mark.parametrize("output", ["table", "json"])
def test_a_cluster_on_a_pool_belongs_to_the_account_there_and_not_to_whoever_asks(sky, monkeypatch, output):  # noqa: F811
    monkeypatch.setenv("USER", "visitor")
    monkeypatch.setattr(recover, "find_unrecorded", lambda *_: [structs.replace(ON_A_POOL, owner="visitor")])
    said = sky("recover", "-o", output)
    assert "shared" in said.out and "visitor" not in said.out + said.err


def test_recover_says_how_a_pool_is_named(sky, user):  # noqa: F811
    user.configure(ssh={"lab": {"hosts": ["gpu1"]}})
    assert "--infra ssh/lab" in sky("recover", "--infra", "lab").err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("jobs launch -c lab -- true", "`sky launch -c lab` runs an ordinary job"),
        ("wait lab --timeout soon", "--timeout: expected a duration"),
        ("start --all --down", "as soon as it is idle"),
        ("autostop --all --cancel -i 5", "without effect"),
    ],
)
def test_a_flag_that_cannot_do_what_it_seems_to_is_explained(sky, line, said):  # noqa: F811
    assert said in sky(*line.split()).err
