"""Errors keep their class and their details when they are merged, or sent to another process."""

import pickle

import pytest

from sky.operations.clusters.launch import _FullError
from sky.operations.clusters.lifecycle import ClusterEndedError
from sky.providers.aws.api import AwsError
from sky.providers.gcp.api import GcpError
from sky.providers.runpod.api import RunpodError
from sky.remote.parallel import do_each

ERRORS = [
    AwsError("UnauthorizedOperation", "", "TerminateInstances", "us-east-1"),
    GcpError("The zone is full.", "zone", status=503, codes=["ZONE_RESOURCE_POOL_EXHAUSTED"]),
    RunpodError("terminate a pod", "it is locked", status=400),
    ClusterEndedError("It has ended.", "Launch it again."),
    _FullError("c", ["k8s: no node has a free GPU"]),
]


def details(error):
    return type(error), str(error), vars(error)


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_error_passes_unchanged_through_parallel_work_and_through_pickle(error):
    def fail(_):
        raise error

    with pytest.raises(type(error)) as raised:
        do_each(fail, ["one", "two"])
    assert details(raised.value) == details(pickle.loads(pickle.dumps(error))) == details(error)
