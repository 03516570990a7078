"""What has been requested from EC2 for a cluster. An intent here is the whole request, so that it can be repeated."""

import time

from msgspec import Struct

from sky.model.cluster import Cluster
from sky.providers.aws.api import Api, Json
from sky.providers.aws.config import ID_TAG
from sky.providers.cloud.ledger import Ledger
from sky.providers.cloud.provider import region_of

# For this long after a create, EC2's reads may not show what it made.
CONSISTENCY_SECONDS = 300


class AwsState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    asked_at: float = 0  # When the latest create was sent.
    group_request: Json | None = None  # This is the open intent to create the security group.
    group_id: str | None = None
    launch_request: Json | None = None  # The open intent to launch the instances. It holds the ClientToken.
    instance_ids: tuple[str, ...] = ()  # The head comes first.
    placement_group: str | None = None  # This name is stored before the group is created.

    @property
    def is_empty(self) -> bool:
        return not (self.group_request or self.group_id or self.launch_request or self.instance_ids)

    @property
    def reads_may_be_stale(self) -> bool:
        return time.time() < self.asked_at + CONSISTENCY_SECONDS


class AwsLedger(Ledger[AwsState]):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, AwsState)
        self.ec2 = Api("ec2", region_of(cluster.offer))
        self.tag_filter = [{"Name": f"tag:{ID_TAG}", "Values": [cluster.id]}]

    def open(self, name: str, request: Json) -> None:
        """Stores an intent. `name` is "group_request" or "launch_request"."""
        self.change(**{name: request}, asked_at=time.time())

    def close(self, name: str) -> None:
        self.change(**{name: None})
