"""History that release 1 saved has no specs, and still gives a record."""

import pytest

import sky
from tests.compatibility.test_stored_files import FORMATS, stored  # noqa: F401


@pytest.mark.parametrize("stored", FORMATS[:1], indirect=True)
def test_what_was_not_kept_is_none(stored):  # noqa: F811
    record = sky.show("ended", 1)
    assert (record.status, record.exit_code) == ("FAILED", 3)
    assert (record.envs, record.user, record.hosts, record.metrics) == (None,) * 4
