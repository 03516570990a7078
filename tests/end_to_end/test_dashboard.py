"""The dashboard in a real Chromium, against real clusters. The tests find things by role and label, as a user does."""

import io
import json
import re
import tarfile

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.bed import wait_for
from tests.clusters import GTX_1080, V100, Cluster
from tests.dashboard.browser import CHROMIUM, NARROW, Dashboard, chromium_on, new_page

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")

MARKUP = "<img src=x onerror=document.title=1>"
TALKER = r"""
printf '\033[31mred\033[0m plain\n'
printf '\r 10%% of it\r100%% of it\n'
echo '<script>document.title=1</script>'
echo "hello from rank $SKY_NODE_RANK"
for step in 1 2 3; do echo "SKY_METRIC step=$step loss=0.$((10 - step))"; done
mkdir -p charts-out && echo "made by rank $SKY_NODE_RANK" > 'charts-out/a [1] <b>.html'
until [ -e ~/dashboard-go ]; do sleep 0.1; done
echo 'after the wait'; sleep 600
"""
COLOURS = ["44", "30;47", "37;41", "33;43", "30;40", "7", "38;5;17", "38;2;0;0;0", "48;5;231", "38;5;16;48;5;21"]
# This returns the WCAG contrast ratio of a piece of a log and what lies behind it.
CONTRAST = """element => {
  const canvas = document.createElement("canvas").getContext("2d");
  const luminance = (...layers) => {
    for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const own = getComputedStyle(element), pane = getComputedStyle(element.closest("[role=log]"));
  const ratio = luminance(own.color) / luminance(pane.backgroundColor, own.backgroundColor);
  return Math.max(ratio, 1 / ratio);
}"""


@pytest.fixture(scope="module")
def dashboard(laptop, _pair):
    with Dashboard(laptop, "--no-open") as running:
        yield running
        exit_code, _, errors = running.interrupt()
    for host in _pair.hosts:
        host.run("rm -rf ~/dashboard-* ~/.local/share/sky/clusters/pair-*/workdir/charts-out")
    assert exit_code == 0 and "Traceback" not in errors


@pytest.fixture(scope="module")
def browser(laptop):
    with chromium_on(laptop) as started:
        yield started


@pytest.fixture
def page(browser):
    with new_page(browser) as opened:
        yield opened


def confirm(page, button, confirmation):
    page.get_by_role("button", name=button, exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name=confirmation).click()


def result(page):
    return page.get_by_role("status", name="Results of actions")


def downloaded(page, link):
    with page.expect_download() as download:
        link.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_the_overview_shows_holders_load_and_why_a_job_waits_and_a_cancel_needs_confirming(pair, dashboard, page):
    page.goto(dashboard.address)
    gpu = page.get_by_role("list", name="GPUs of right").get_by_role("listitem").filter(has_text="1080")
    expect(gpu).to_contain_text("Free")
    holder = pair.submit("-n", MARKUP, "--gpus", "1080:1", "--", "sleep 600")
    waiter = pair.submit("-n", "next in line", "--gpus", "1080:1", "--", "sleep 600")
    try:
        pair.hosts[1].set_gpus([(GTX_1080, None, 83), V100])
        expect(gpu.get_by_role("meter", name="Load")).to_have_attribute("aria-valuenow", "83")
    finally:
        pair.hosts[1].set_gpus([GTX_1080, V100])
    expect(page.get_by_role("region", name="Waiting")).to_contain_text(re.compile(f"next in line.*job {holder}", re.S))

    gpu.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    page.get_by_role("button", name="Cancel job").press("Enter")
    page.keyboard.press("Enter")  # The focus is on the button that does nothing.
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.get_by_role("button", name="Cancel job")).to_be_focused()
    assert pair.job(holder)["status"] == "RUNNING"
    confirm(page, "Cancel job", "Cancel job")
    expect(result(page)).to_contain_text(f"Job {holder} is cancelled.")
    pair.wait(waiter, "RUNNING")

    page.get_by_role("link", name="Timeline").click()
    lane = page.get_by_role("group", name="right:0 (1080)")
    expect(lane.get_by_role("link", name=f"Job {holder} ({MARKUP}), CANCELLED")).to_be_visible()
    expect(lane.get_by_role("link", name=f"Job {waiter} (next in line), RUNNING")).to_be_visible()
    assert page.locator("main img").count() == 0


def test_a_job_has_a_live_log_for_each_rank_with_charts_and_files(pair, dashboard, page):
    job = pair.submit("--gpus", "V100:1", "--num-nodes", "2", "--", TALKER)
    page.goto(dashboard.link(f"/jobs/pair/{job}"))
    first, second = (page.get_by_role("log", name=f"Rank {rank}") for rank in (0, 1))
    expect(second).to_contain_text("hello from rank 1")
    expect(first).to_contain_text("100% of it<script>document.title=1</script>hello from rank 0")
    expect(first).not_to_contain_text("10%")
    expect(first.get_by_text("red", exact=True)).to_have_css("color", "rgb(255, 123, 132)")
    expect(page.get_by_role("img", name="Chart of loss against step").locator("canvas")).to_be_visible()
    expect(page.get_by_role("region", name="Metrics")).to_contain_text("loss 0.7")
    expect(page.get_by_role("img", name="Chart of GPU load").locator("canvas")).to_be_visible()

    first.get_by_text("hello from rank 0").select_text()
    for host in pair.hosts:
        host.write("~/dashboard-go", "")
    expect(first).to_contain_text("after the wait")
    assert page.evaluate("getSelection().toString()").strip() == "hello from rank 0"

    page.keyboard.press("/")
    page.keyboard.type("HELLO from")
    expect(page.get_by_role("list", name="Matching lines").get_by_role("link")).to_have_text(
        ["rank 0 hello from rank 0", "rank 1 hello from rank 1"]
    )
    expect(page.get_by_label("Search the log")).to_be_focused()
    assert b"\x1b[31mred" in downloaded(page, page.get_by_role("link", name="Download the log of Rank 1"))[1]

    files = page.get_by_role("region", name="Files")
    files.get_by_label("Host").select_option(pair.job(job)["hosts"][1])
    files.get_by_role("button", name="Refresh").click()
    name, archive = downloaded(page, files.get_by_role("link", name="Download charts-out"))
    with tarfile.open(fileobj=io.BytesIO(archive)) as folder:
        assert name == "charts-out.tar"
        assert folder.extractfile("charts-out/a [1] <b>.html").read() == b"made by rank 1\n"
    files.get_by_role("link", name="charts-out/", exact=True).click()
    assert downloaded(page, files.get_by_role("link", name="Download a [1] <b>.html"))[1] == b"made by rank 1\n"
    for path in ("../node-0/queue.db", "/etc/passwd", "charts-out/%252e%252e/%252e%252e", "charts-ou*", ""):
        url = (
            f"http://127.0.0.1:{dashboard.port}/api/jobs/pair/{job}/files/download?token={dashboard.token}&path={path}"
        )
        assert "error" in json.loads(pair.client.run(["curl", "-s", url]).stdout)


def test_text_of_any_colour_on_any_background_can_be_read(pair, dashboard, page):
    job = pair.submit("--", "printf", "%b\\n", *(f"\\033[{codes}m<{codes}>\\033[0m" for codes in COLOURS))
    page.goto(dashboard.link(f"/jobs/pair/{job}"))
    ratios = {codes: page.get_by_role("log").get_by_text(f"<{codes}>").evaluate(CONTRAST) for codes in COLOURS}
    assert {codes: ratio for codes, ratio in ratios.items() if ratio < 4.5} == {}


def test_a_long_log_follows_its_end_keeps_a_readers_place_and_jumps_to_a_match(pair, dashboard, page):
    script = "seq -f 'line %g.' 200000; until [ -e ~/dashboard-more ]; do sleep 0.1; done; echo 'one more'"
    job = pair.submit("--host", "left", "--", script)
    page.goto(dashboard.link(f"/jobs/pair/{job}"))
    log = page.get_by_role("log")
    expect(log.get_by_text("line 200000.")).to_be_in_viewport()
    log.get_by_text("line 199800.").scroll_into_view_if_needed()
    expect(page.get_by_label("Follow")).not_to_be_checked()
    pair.head.write("~/dashboard-more", "")
    expect(log).to_contain_text("one more")
    expect(log.get_by_text("line 199800.")).to_be_in_viewport()

    page.get_by_label("Search the log").fill("line 12345.")
    page.get_by_role("list", name="Matching lines").get_by_role("link").click()
    expect(log.get_by_text("line 12346.")).to_be_in_viewport()
    page.reload()
    expect(log.get_by_text("line 12344.")).to_be_in_viewport()
    page.get_by_role("button", name="Go to start").click()
    expect(log.get_by_text("line 1.", exact=True)).to_be_in_viewport()
    page.get_by_label("Follow").check()
    expect(log.get_by_text("one more")).to_be_in_viewport()
    assert log.locator("div").count() <= 3000


def test_a_port_of_a_job_on_a_worker_is_a_link_that_gets_no_token(pair, dashboard, page):
    server = (
        "from http.server import *\n"
        "class Echo(BaseHTTPRequestHandler):\n"
        "    def do_GET(self):\n"
        "        self.send_response(200); self.end_headers()\n"
        "        self.wfile.write(f'Got {self.path} {self.headers}'.encode())\n"
        "ThreadingHTTPServer(('127.0.0.1', 18123), Echo).serve_forever()"
    )
    job = pair.submit("--host", "right", "--", "python3", "-c", server)
    page.goto(dashboard.link(f"/jobs/pair/{job}"))
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open port 18123").click()
    expect(opened.value.locator("body")).to_contain_text("Got / Host: 127.0.0.1:18123")
    assert dashboard.token not in opened.value.content()
    opened.value.close()
    page.get_by_role("button", name="Close port 18123").click()
    wait_for(lambda: pair.client.run("curl -s 127.0.0.1:18123", check=False).returncode == 7)


def test_a_sweep_is_found_sorted_plotted_and_its_failures_run_again(pair, dashboard, browser, page):
    script = 'echo "SKY_METRIC loss=$((12 - x))"; [ $x != 9 ] || [ "$KEY" = new ]'
    first = pair.submit("-n", "dashboard-grid", "--secret", "KEY=old", "--sweep", "x=2,9,10", "--", script)
    page.goto(dashboard.address)
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.get_by_role("row", name="dashboard-grid")).to_contain_text("sweep of 3")
    page.get_by_role("searchbox").fill("dashboard-grid")
    page.get_by_role("button", name="Failed").click()
    expect(page.get_by_role("row")).to_contain_text(["Name", "exited with code 1"])
    page.get_by_role("link", name="x=9").click()

    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuetext", "2 succeeded, 1 failed")
    parameters = page.get_by_role("table").locator("tbody td:nth-child(3)")
    expect(parameters).to_have_text(["10", "9", "2"])
    expect(page.get_by_role("img", name="Plot of loss against x").locator("canvas")).to_be_visible()
    page.get_by_role("button", name="x", exact=True).press("Enter")
    page.get_by_label("Y axis").select_option("Duration in seconds")
    expect(parameters).to_have_text(["2", "9", "10"])
    with new_page(browser, viewport=NARROW, color_scheme="dark") as other:
        other.goto(page.url)
        expect(other.get_by_role("img", name="Plot of Duration in seconds against x")).to_be_visible()
        expect(other.get_by_role("columnheader", name="x", exact=True)).to_have_attribute("aria-sort", "ascending")
        expect(other.locator("body")).to_have_css("background-color", "rgb(14, 16, 20)")
        for view, last in (
            ("/", "left"),
            ("/jobs", "dashboard-grid"),
            ("/timeline", "left:0"),
            (f"/jobs/pair/{first}", "Files"),
        ):
            other.goto(dashboard.link(view))
            expect(other.get_by_text(last).first).to_be_visible()
            assert other.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]

    page.get_by_role("button", name="Rerun failed jobs").click()
    page.get_by_label("Secret KEY").fill("new")
    page.get_by_role("button", name="Rerun jobs").click()
    result(page).get_by_role("link").click()
    expect(page.get_by_role("main")).to_contain_text("SUCCEEDED")
    assert pair.job(first + 3)["point"] == {"x": "9"}


def test_a_host_is_drained_and_resumed(pair, dashboard, page):
    def state():
        return next(host["state"] for host in pair.client.sky_json("hosts", "list") if host["host"] == "right")

    page.goto(dashboard.address)
    try:
        pair.wait(pair.submit("--host", "right", "--", "sleep 600"), "RUNNING")
        confirm(page, "Drain right", "Drain host")
        expect(result(page)).to_contain_text("will finish on right")
        expect(page.get_by_role("region", name="Host right")).to_contain_text("DRAINED")
        assert state() == "drained"
        confirm(page, "Resume right", "Resume host")
        expect(result(page)).to_contain_text("right takes jobs again")
        expect(result(page)).not_to_contain_text("is drained", timeout=1000)
        assert state() == "active"
    finally:
        pair.client.sky("hosts", "resume", "pair", "right")


def test_a_silent_cluster_blocks_nothing_and_is_then_stopped_and_taken_down(bed, pair, dashboard, browser, page):
    laptop = pair.client
    with bed.add_host("lone", gpus=[GTX_1080]) as host:
        laptop.sky("hosts", "add", "lone")
        lone = Cluster(laptop, "lone", [host])
        lone.launch("-n", "kept", "--gpus", "1", "--", "echo from the past; echo result > result.txt")
        holder = lone.submit("-n", "holder", "--gpus", "1", "--", "until [ -e ~/go ]; do sleep 0.1; done")
        page.goto(dashboard.address)
        expect(page.get_by_role("list", name="GPUs of lone")).to_contain_text("holder")
        host.cut_link()
        with Dashboard(laptop, "--no-open") as fresh, new_page(browser) as other:
            other.goto(fresh.address)
            expect(other.get_by_role("region", name="Cluster pair")).to_contain_text("Free")
            expect(other.get_by_role("region", name="Cluster lone")).to_contain_text("UNREACHABLE")
            other.goto(fresh.link("/jobs/lone/1"))
            expect(other.get_by_role("alert")).to_contain_text("lone")
            assert fresh.interrupt()[0] == 0
            expect(other.get_by_role("alert")).to_contain_text("The dashboard has stopped")
        expect(page.get_by_role("region", name="Cluster lone")).to_contain_text("UNREACHABLE")
        expect(page.get_by_role("list", name="GPUs of lone")).to_contain_text("As last seen")
        expect(page.get_by_role("main")).to_contain_text("GPUs in use1")
        page.get_by_role("list", name="GPUs of lone").get_by_role("link", name=f"#{holder} holder").click()
        expect(page.get_by_role("region", name="As last seen")).to_contain_text(re.compile("holder.*RUNNING.*GPU:1"))
        host.write("~/go", "")
        host.heal_link()

        page.goto(dashboard.address)
        expect(page.get_by_role("region", name="Cluster lone")).to_contain_text("Free")
        stale = json.dumps({"action": "down", "cluster": "lone", "cluster_id": "that of an earlier one"})
        url = f"http://127.0.0.1:{dashboard.port}/api/actions?token={dashboard.token}"
        assert "nothing was done" in laptop.run(["curl", "-s", "-d", stale, url]).stdout
        confirm(page, "Stop lone", "Stop cluster")
        expect(page.get_by_role("region", name="Cluster lone")).to_contain_text("STOPPED")
        assert lone.status()["status"] == "STOPPED"
        confirm(page, "Down lone", "Take cluster down")
        expect(result(page)).to_contain_text("Cluster lone is down.")
        expect(page.get_by_role("region", name="Cluster lone")).to_have_count(0)
        laptop.sky("hosts", "remove", "lone")

        page.get_by_role("link", name="Jobs", exact=True).click()
        page.get_by_label("Cluster", exact=True).select_option("lone (ended)")
        page.get_by_role("link", name="kept").click()
        expect(page.get_by_role("log")).to_have_text("from the past")
        assert downloaded(page, page.get_by_role("link", name="Download result.txt")) == ("result.txt", b"result\n")
        expect(page.get_by_role("button", name="Rerun")).to_have_count(0)
