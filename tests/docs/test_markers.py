"""A page that shows a command which no test runs, or output which the command does not print, fails."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.docs.output import first_missing
from tests.docs.pages import Command, File, PageError, read_parts
from tests.docs.reader import Reader, with_outputs
from tests.docs.scenes import Scene

IN_SCENE = "<!-- test: in lab -->\n\n"
EXCUSED = "<!-- test: not run: it costs money -->\n\n"
LINES = st.lists(st.text("xyz ", min_size=1).filter(str.strip), min_size=1)


@pytest.mark.parametrize(
    "page",
    [
        "```sh\nsky status\n```",
        "```console\n$ ls\n```",
        "```python\nimport sky\n```",
        "```python\n# train.py\nimport sky\n```",
        "- A list\n\n  ```bash\n  ls\n  ```",
        IN_SCENE + "```\nsky status\n```",
        IN_SCENE + "```text\n$ ls\n```",
        IN_SCENE + "    sky status",
        IN_SCENE + "```console\nsky status\n```",
        IN_SCENE + "<!-- test: skip -->",
        EXCUSED + "```sh\ncd /; sky status\n```",
        EXCUSED + "```console\n$ USER=x sky status\n```",
        EXCUSED + "```python\nsky.status()\n```",
        EXCUSED + "```sh\ntests/run\n```\n\n```sh\nls\n```",
    ],
)
def test_a_command_that_would_not_run_is_an_error(page):
    with pytest.raises(PageError):
        read_parts(page)


def test_a_page_is_read_as_steps():
    page = IN_SCENE + "```yaml\n# a.yaml\nrun: x\n```\n\n```console\n$ one \\\n  more\nsaid\n$ two  # exits 3\n```\n"
    [part] = read_parts(page)
    file, one, two = part.steps
    assert (part.scene, file) == ("lab", File("a.yaml", "# a.yaml\nrun: x\n"))
    assert (one.text, one.shown, one.exit_code, two.shown, two.exit_code) == ("one \\\n  more", ["said"], 0, [], 3)
    assert with_outputs(page, [(one, "a\nb\n"), (two, "c\n")]) == page.replace("said", "a\nb").replace("3\n", "3\nc\n")


@pytest.mark.parametrize(
    ("shown", "printed", "is_same"),
    [
        ("1  train  4m 10s  10.0.0.1  lab-1f0c9a2e  2.3 GiB", "1 train 3s 10.100.0.12 lab-62585610 45 kB", True),
        ("Job 1 ... lab.", "Job 1 submitted to lab.", True),
        ("Job 1 submitted", "Job 1 submitted to lab.", False),
        ("Job 1 submitted to lab.", "Job 2 submitted to lab.", False),
        ("loss=0.1216000", "loss=0.1217000", False),
        ("1 RUNNING", "1 PENDING", False),
    ],
)
def test_only_unstable_values_may_differ(shown, printed, is_same):
    assert (first_missing([shown], printed) is None) == is_same


def test_output_that_varies_keeps_its_words():
    assert first_missing(["1 on gpu1", "done"], "done\n2 on gpu2", varies=True) is None
    assert first_missing(["1 on gpu1", "done"], "done\n2 on gpu2") == "1 on gpu1"
    assert first_missing(["1 RUNNING", "2 RUNNING"], "1 RUNNING\n2 FAILED", varies=True) == "2 RUNNING"


def test_a_ranking_on_any_host_keeps_its_order():
    assert first_missing(["7 gpu1", "5 gpu1"], "7 gpu2\n5 gpu1", any_host=True) is None
    assert first_missing(["7 gpu1", "5 gpu1"], "5 gpu1\n7 gpu2", any_host=True) == "5 gpu1"


@given(LINES, st.booleans())
def test_a_page_may_leave_lines_out_but_not_add_one(lines, varies):
    output = "\n".join(lines)
    assert first_missing(lines[::2], output, varies=varies) is None
    assert first_missing([*lines, lines[0]], output, varies=varies) is not None


def test_a_wrong_exit_code_or_output_is_reported(bed):
    with Scene(bed) as scene:
        reader = Reader(scene, patience=0)
        reader.take(Command("cd dataset; export WORD=kept", 1))
        reader.take(Command("echo $WORD *", 2, shown=["kept labels.csv"]))
        reader.take(Command("false", 3))
        reader.take(Command("true  # exits 100", 4))
        reader.take(Command("echo this", 5, shown=["that"]))
    assert [problem.partition(":")[0] for problem in reader.problems] == ["Line 3", "Line 4", "Line 5"]
