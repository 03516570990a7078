"""Every command in the manual runs, and prints what its page shows."""

import contextlib

import pytest

from tests.docs.pages import PAGES, PageError, name_of, read_parts
from tests.docs.reader import Reader, with_outputs
from tests.docs.scenes import SCENES, Scene

# These pages run without --heavy, apart from their parts in a slow scene.
MOST_READ = ("README", "tutorial", "guides/own-machines", "guides/jobs", "guides/debugging")
QUICK_SCENES = ("laptop", "hosts", "lab")


def cases():
    for page in PAGES:
        # A page that cannot be read fails test_a_page_has_a_scene_for_each_command.
        with contextlib.suppress(PageError):
            for index, part in enumerate(read_parts(page.read_text())):
                is_quick = name_of(page) in MOST_READ and part.scene in QUICK_SCENES
                marks = [] if is_quick else [pytest.mark.heavy]
                if part.scene == "kubernetes" or name_of(page) == "tutorial":
                    marks.append(pytest.mark.empty_hosts)
                yield pytest.param(page, index, id=f"{name_of(page)}-{index}-{part.scene}", marks=marks)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_has_a_scene_for_each_command(page):
    assert [part.scene for part in read_parts(page.read_text()) if part.scene not in SCENES] == []


@pytest.mark.parametrize(("page", "index"), list(cases()))
def test_the_commands_do_what_the_page_says(bed, page, index, request):
    text, rewrites = page.read_text(), request.config.getoption("--rewrite-output", False)
    part = read_parts(text)[index]
    with Scene(bed) as scene:
        SCENES[part.scene](scene)
        reader = Reader(scene, patience=15 if rewrites else 60)
        try:
            for step in part.steps:
                reader.take(step)
                if reader.problems and not rewrites:
                    break
        finally:
            if rewrites and reader.outputs and page.read_text() == text:
                page.write_text(with_outputs(text, reader.outputs))
    assert not reader.problems, "\n".join(reader.problems)
