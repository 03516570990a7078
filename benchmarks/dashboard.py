"""How soon the dashboard shows its content in a real Chromium, with a very long queue and a very long log."""

import statistics

from benchmarks.rig import row, seconds
from tests.clusters import Cluster
from tests.dashboard.browser import Dashboard, chromium_on, new_page

POINTS = 100_000
LOG_BYTES = 10**9
RUNS = 3
LIMIT = 1.0
# The page notes when it has drawn the frame that holds the text, counted from the start of its navigation.
WATCH = """
new MutationObserver((_, observer) => {
  if (!document.querySelector("main")?.textContent.includes(%r)) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => console.info(`painted ${performance.now()}`)));
}).observe(document, { childList: true, subtree: true, characterData: true });
"""


def first_paint(browser, client, view, text):
    """Returns the median time until a view shows this text. Each run has a new server and an empty browser cache."""

    def once():
        with Dashboard(client, "--no-open") as dashboard, new_page(browser) as page:
            page.add_init_script(WATCH % text)
            with page.expect_console_message(lambda message: message.text.startswith("painted")) as painted:
                page.goto(dashboard.link(view), wait_until="commit")
            return float(painted.value.text.split()[1]) / 1000

    return statistics.median(once() for _ in range(RUNS))


def time_to_search(page, label, text, result):
    return seconds(lambda: (page.get_by_label(label).fill(text), page.get_by_text(result).first.wait_for()))


def large_queue_and_log(rig, _):
    client, box = rig.client, Cluster(rig.client, "box")
    line = "step 12345 of the training run, with a loss of 0.123456 and a learning rate of 0.000100"
    talker = box.submit("--", f"yes '{line}' | head -c {LOG_BYTES}; echo; echo the last line | tr a-z A-Z")
    box.wait(talker, "SUCCEEDED", timeout=300)
    sweep = box.submit("-n", "large", "--gpus", "1080:1", "--sweep", f"n=1..{POINTS}", "--", "sleep 3600")
    with chromium_on(client) as browser:
        first_paint(browser, client, "/jobs", "Jobs")  # The browser's first pages pay for its own start.
        for name, view, text in (
            (f"the overview, with {POINTS:,} jobs", "/", "Memory0.0"),
            ("the list of those jobs", "/jobs", "sweep of"),
            ("their sweep", f"/sweeps/box/{sweep}", f"of {POINTS:,} ended"),
            ("the end of a 1 GB log", f"/jobs/box/{talker}", "THE LAST LINE"),
        ):
            yield row(f"The dashboard's first paint: {name}", first_paint(browser, client, view, text), LIMIT)
        with Dashboard(client, "--no-open") as dashboard, new_page(browser) as page:
            whole = page.get_by_text(f"sweep of {POINTS:,}")
            yield row(
                "Until it has fetched all those jobs",
                seconds(lambda: (page.goto(dashboard.link("/jobs")), whole.wait_for())),
            )
            yield row("Searching them", time_to_search(page, "Search jobs", "n=77777", "n=77777"))
            page.goto(dashboard.link(f"/jobs/box/{talker}"))
            page.get_by_text("THE LAST LINE", exact=True).wait_for()
            yield row(
                "Searching the whole 1 GB log", time_to_search(page, "Search the log", "last line", "1 matching line")
            )
    client.sky("cancel", "box", "-g", str(sweep))
    rig.host.run(f"rm ~/.local/share/sky/clusters/box-*/node-0/jobs/{talker}/1.0.log")
