"""The dashboard in a real Chromium, with managed jobs, a rented cluster, and a cluster that release 1 started."""

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.clusters import GTX_1080, Cluster
from tests.compatibility.releases import current_release, install, release_1
from tests.dashboard.browser import CHROMIUM, Dashboard, chromium_on, new_page
from tests.operations.managed.support import launch, managed
from tests.providers.cloud.aws import FakeAws

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")]


def test_a_managed_job_on_a_rented_machine_is_listed_priced_followed_and_cancelled(bed):
    with bed.add_client("manager", runs_jobs=True) as client, FakeAws(bed, regions=("us-east-1",)) as aws:
        aws.configure(client)
        client.write_config({"aws": {}})
        job = launch(
            client,
            "-n",
            "looked-after",
            "--infra",
            "aws",
            "--gpus",
            "T4:1",
            "--",
            "echo SKY_METRIC loss=0.5; sleep 600",
        )
        with Dashboard(client, "--no-open") as dashboard, chromium_on(client) as browser, new_page(browser) as page:
            page.goto(dashboard.address)
            expect(page.get_by_role("region", name="Cost")).to_contain_text("g4dn.xlarge")
            expect(page.get_by_role("region", name="Cost")).to_contain_text("$0.50 an hour")
            expect(page.get_by_role("link", name="looked-after")).to_be_visible(timeout=180_000)
            expect(page.get_by_role("main")).to_contain_text("Running1 job")
            page.get_by_role("link", name="Jobs", exact=True).click()
            row = page.get_by_role("row", name="looked-after").filter(has_text="managed")
            expect(row).to_contain_text("RUNNING")
            expect(page.get_by_role("row", name="sky-jobs-controller")).to_have_count(0)
            row.get_by_role("link").click()
            expect(page.get_by_role("log")).to_contain_text("SKY_METRIC loss=0.5", timeout=180_000)
            expect(page.get_by_role("region", name="Metrics")).to_contain_text("loss0.5")
            page.get_by_role("button", name="Cancel job").click()
            page.get_by_role("dialog").get_by_role("button", name="Cancel job").click()
            expect(page.get_by_role("status", name="Results of actions")).to_contain_text(f"job {job} is cancelled")
            assert managed(client, job)["status"] == "CANCELLED" and not aws.instances()
            page.get_by_role("link", name="Overview").click()
            expect(page.get_by_role("main")).to_contain_text("nothing is rented")
            expect(page.get_by_role("region", name="Cost").get_by_role("listitem")).to_have_count(1)
            assert "Traceback" not in dashboard.interrupt()[2]


@pytest.mark.empty_hosts
def test_a_cluster_of_release_1_shows_its_gpus_jobs_timeline_and_logs(bed):
    with bed.add_host("elder", [GTX_1080]) as host, bed.add_client("elder-laptop") as client:
        install(client, release_1())
        client.sky("hosts", "add", "elder")
        cluster = Cluster(client, "elder", [host])
        cluster.launch(
            "-d", "-n", "veteran", "--gpus", "1", "--", "echo first; until [ -e ~/go ]; do sleep 0.1; done; echo second"
        )
        install(client, current_release())
        with Dashboard(client, "--no-open") as dashboard, chromium_on(client) as browser, new_page(browser) as page:
            page.goto(dashboard.address)
            page.get_by_role("list", name="GPUs of elder").get_by_role("link", name="veteran").click()
            expect(page.get_by_role("log")).to_have_text("first")
            expect(page.get_by_role("region", name="Files")).to_contain_text("older sky")
            host.write("~/go", "")
            expect(page.get_by_role("log")).to_have_text("firstsecond")
            page.get_by_role("link", name="Timeline").click()
            expect(page.get_by_role("group", name="elder:0 (1080)").get_by_role("link", name="veteran")).to_be_visible()
            assert "Traceback" not in dashboard.interrupt()[2]
