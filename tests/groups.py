"""Divides the tests into groups that each run whole in one worker, and puts the longest groups first."""

import os

import pytest

TESTS = os.path.dirname(__file__)
# The files that use one of these fixtures form a group, so that its cluster is built once. The first match counts.
SHARED_CLUSTERS = ("_pair", "_thomas", "subject", "_duo")
# A long group that began late would run on alone. The groups whose names start like these go first, in this order.
LONGEST_FIRST = (
    "_pair",
    "faults/test_campaign.py",
    "subject",
    "providers/batch/test_contract.py",
    "_thomas",
    "providers/batch/test_slurm_faults.py",
    "compatibility/test_release_1",
    "providers/cloud/aws/test_end_to_end.py",
    "operations/managed/",
    "examples/",
    "docs/test_commands.py",
    "end_to_end/",
    "_duo",
    "agent/buckets/test_on_a_cluster.py",
    "providers/cloud/",
    "providers/batch/",
    "remote/runtime/",
    "transport/",
)


def arrange_in_groups(items):
    """Mark each test with its file's group, and sort the groups. The tests of a group keep their order."""
    fixtures = {}
    for item in items:
        fixtures.setdefault(item.path, set()).update(item.fixturenames)
    groups = {path: _group(path, used) for path, used in fixtures.items()}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups[item.path]))
    items.sort(key=lambda item: _rank(groups[item.path]))


def _group(path, fixtures):
    return next((name for name in SHARED_CLUSTERS if name in fixtures), os.path.relpath(path, TESTS))


def _rank(group):
    return next((rank for rank, start in enumerate(LONGEST_FIRST) if group.startswith(start)), len(LONGEST_FIRST))
