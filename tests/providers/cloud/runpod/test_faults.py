"""Refusals, lost replies and wrong keys: nothing is rented twice, left over, or taken for gone without proof."""

import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sky.model.errors import ResourcesUnavailableError, SkyError
from sky.model.states import ClusterStatus
from sky.operations.clusters.cost import cost_report
from sky.providers.cloud import polling
from sky.providers.runpod import api, instances, ledger
from sky.state.lookup import find_cluster, get_cluster
from tests.providers.cloud.runpod.fake import NoReply
from tests.providers.cloud.runpod.fleet import Refusal
from tests.providers.cloud.runpod.support import ACT, CREATE
from tests.providers.cloud.runpod.test_lifecycle import LOGIN

UNANSWERED = [NoReply(), Refusal(502, "upstream failed")]


def test_a_lack_of_capacity_fails_over_and_releases_the_pods_that_were_made(user, runpod):
    runpod.fleet.stock["EU-RO-1"] = 1
    assert user.launch({"num_nodes": 2}).offer.infra == "runpod/US/US-KS-2"
    assert [pod["dataCenterId"] for pod in runpod.pods()] == ["US-KS-2"] * 2 and len(runpod.fleet.created) == 3


@pytest.mark.parametrize(
    ("status", "attempts", "text"),
    [(400, 3, "-r keeps trying"), (402, 1, "Add credit"), (403, 1, "read and write"), (422, 1, "RunPod's own words")],
)
def test_a_refusal_rules_out_as_much_as_its_status_means(user, runpod, status, attempts, text):
    runpod.fail(CREATE, Refusal(status, "RunPod's own words"), times=9)
    with pytest.raises(ResourcesUnavailableError, match=text):
        user.launch()
    assert len(runpod.bodies(CREATE)) == attempts and find_cluster("c") is None and cost_report() == []


def test_throttling_is_waited_out_for_as_long_as_runpod_asks(user, runpod, monkeypatch):
    pauses = []
    monkeypatch.setattr(polling, "sleep", lambda seconds: pauses.append(seconds * polling._LEAST_JITTER))
    runpod.fail(CREATE, Refusal(429, "slow down", {"Retry-After": 30}), times=2)
    assert user.launch().offer.infra == "runpod/RO/EU-RO-1"
    assert sum(pause >= 30 for pause in pauses) == 2 and len(runpod.fleet.created) == 1


@pytest.mark.parametrize("error", UNANSWERED)
@pytest.mark.parametrize("kind", ["pods", "clusters", "registries", "network-volumes"])
def test_what_a_lost_reply_created_is_found_and_used(user, runpod, kind, error):
    more = {"num_nodes": 2, "volumes": {"/data": {"name": "new", "size": 10}}}
    more |= {} if kind == "clusters" else {"secrets": LOGIN}
    runpod.fail(f"POST /v2/{kind}", error, after_acting=True)
    user.launch(more, image_id="docker:app", network_tier="best" if kind == "clusters" else None)
    fleet = runpod.fleet
    assert (len(fleet.created), len(fleet.volumes), len(fleet.clusters) + len(fleet.registries)) == (2, 1, 1)
    user.down()
    assert runpod.leftovers() == []


@pytest.mark.parametrize("error", UNANSWERED)
@pytest.mark.parametrize("then", ["start", "down"])
def test_nothing_more_is_rented_while_an_unanswered_create_is_not_listed(user, runpod, error, then):
    runpod.hides_new_pods = True
    runpod.fail(CREATE, error, after_acting=True)
    for command in (user.launch, user.start, user.down):
        with pytest.raises(SkyError, match="nothing is rented twice"):
            command()
    assert len(runpod.bodies(CREATE)) == 1 and user.observe().status == ClusterStatus.INIT
    runpod.hides_new_pods = False
    getattr(user, then)()
    assert len(runpod.fleet.created) == 1 and len(runpod.pods()) == (then == "start")


def test_a_create_that_never_arrived_is_sent_again_only_once_that_is_certain(user, runpod, monkeypatch):
    runpod.fail(CREATE, NoReply())
    with pytest.raises(SkyError, match="nothing is rented twice"):
        user.launch()
    monkeypatch.setattr(ledger, "CONSISTENCY_SECONDS", 0)
    assert user.start().status == ClusterStatus.UP and len(runpod.fleet.created) == 1


@pytest.mark.parametrize("then", ["start", "down"])
def test_a_pod_that_appears_after_it_was_given_up_is_terminated(user, runpod, then):
    user.launch()
    user.stop()
    late = runpod.fleet.create_pod(runpod.bodies(CREATE)[0])
    getattr(user, then)()
    assert late["id"] not in runpod.fleet.pods and len(runpod.pods()) == (then == "start")


def test_a_pod_that_appears_after_its_cluster_was_taken_down_is_terminated_by_the_next_launch(
    user, runpod, monkeypatch
):
    runpod.fail(CREATE, NoReply())
    with pytest.raises(SkyError, match="nothing is rented twice"):
        user.launch()
    monkeypatch.setattr(ledger, "CONSISTENCY_SECONDS", 0)
    user.down()
    assert user.heard_of("Should it still appear")
    late = runpod.fleet.create_pod(runpod.bodies(CREATE)[0])
    user.launch()
    assert late["id"] not in runpod.fleet.pods and len(runpod.pods()) == 1 and user.heard_of("long after the request")


def test_a_client_that_dies_during_a_create_resumes_with_the_same_pod(user, runpod, monkeypatch):
    def create_and_die(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    real = api.create
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(api, "create", create_and_die)
        user.launch({"num_nodes": 2})
    assert user.start().status == ClusterStatus.UP
    assert [name[-2:] for name in runpod.fleet.created] == ["-0", "-1"]


def test_a_server_that_cannot_be_reached_has_created_nothing(user, runpod, monkeypatch):
    monkeypatch.setenv("SKY_RUNPOD_API_URL", "http://127.0.0.1:1")
    with pytest.raises(api.RunpodError, match="cannot be reached") as failure:
        api.create("provide a pod", "pods", {})
    assert not failure.value.may_have_acted


def test_an_image_that_cannot_be_pulled_ends_the_launch_after_one_pod(user, runpod):
    runpod.fleet.private_images["team/app"] = ("me", "hunter2")
    with pytest.raises(ResourcesUnavailableError, match=r"pull access denied.*SKYPILOT_DOCKER_USERNAME"):
        user.launch(image_id="docker:team/app")
    assert len(runpod.fleet.created) == 1 and runpod.leftovers() == []


def test_a_pod_without_a_public_port_is_released_and_counted_as_paid_for(user, runpod, monkeypatch):
    monkeypatch.setattr(instances, "_ADDRESS_SECONDS", 0)
    runpod.fleet.without_public_ip.add("EU-RO-1")
    assert user.launch().offer.infra == "runpod/US/US-KS-2" and user.heard_of("no public port")
    assert len(runpod.pods()) == 1 and len(cost_report()) == 2


def test_a_pod_that_exits_while_it_starts_is_not_waited_for(user, runpod, monkeypatch):
    monkeypatch.setattr(runpod.fleet, "_run", lambda pod: pod.update(status="EXITED"))
    monkeypatch.setattr(instances, "_START_SECONDS", 2)
    with pytest.raises(ResourcesUnavailableError, match="failed to start"):
        user.launch(infra="runpod/RO")
    assert runpod.leftovers() == []


def test_another_accounts_key_does_not_make_the_cluster_seem_gone(user, runpod, monkeypatch):
    user.launch()
    monkeypatch.setenv("RUNPOD_API_KEY", runpod.strangers_key)
    for command in (user.observe, user.down, user.stop):
        with pytest.raises(SkyError, match="Switch back to that key"):
            command()
    assert get_cluster("c").status != ClusterStatus.ENDED
    monkeypatch.setenv("RUNPOD_API_KEY", runpod.second_key)
    assert user.down().status == ClusterStatus.ENDED and runpod.leftovers() == []


def test_a_pod_that_a_listing_leaves_out_is_not_taken_for_gone(user, runpod, monkeypatch):
    user.launch({"num_nodes": 2})
    monkeypatch.setattr(api, "list_pods", list)
    assert user.observe().status == ClusterStatus.UP


CALLS = [CREATE, ACT, "GET /v2/pods", "GET /v2/pods/{id}", "DELETE /v2/pods/{id}"]
ERRORS = [*UNANSWERED, Refusal(429, "slow down")]


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(CALLS), st.sampled_from(ERRORS), st.booleans()), max_size=6))
def test_no_run_of_faults_rents_twice_or_leaves_a_pod(user, runpod, monkeypatch, faults):
    def launch():
        return user.start() if find_cluster("c") else user.launch({"num_nodes": 2}, infra="runpod/RO")

    monkeypatch.setattr(ledger, "CONSISTENCY_SECONDS", 0.2)
    runpod.most_pods = 0
    for call, error, after_acting in faults:
        runpod.fail(call, error, after_acting=after_acting and getattr(error, "status", None) != 429)
    for command in (launch, user.stop, user.start, user.down):
        deadline = time.monotonic() + 30
        while True:
            try:
                command()
                break
            except SkyError:
                assert time.monotonic() < deadline
    assert runpod.most_pods == 2 and runpod.leftovers() == []
