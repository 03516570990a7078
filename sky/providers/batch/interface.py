"""The interface of an HPC site, where one batch job is the cluster.

The client stages all that the cluster needs in its folder on the site's shared file system. That includes
`run-node`, which the batch script starts once on each host, and which runs until the cluster ends:

    ./run-node --rank N --cpus N [--memory-mib N] [--all-gpus]

It finds the host's GPUs from the variables that the scheduler sets, and the scheduler's name for the host in
SKY_HOST_NAME. When it ends on any host, so must the job.
"""

from abc import abstractmethod
from collections.abc import Sequence

from sky.model.cluster import Cluster, Host, Offer
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.providers.base import OfferSource
from sky.remote.render import RayConfig


class Site(OfferSource):
    """`inspect` says PENDING with the site's reason, UP with `ends_at`, or STOPPED with how the job ended.

    `stop` and `release` cancel the job and return once it has ended. They leave a borrowed allocation alone.
    """

    template = "allocation-ray.yml.j2"

    @abstractmethod
    def adapt(self, offer: Offer, reporter: Reporter) -> Offer:
        """Asks the site what it has, and returns the offer in its terms.

        Raises SubmissionRefusedError if the site could never run it.
        """

    @abstractmethod
    def cpu_types(self, offer: Offer) -> Sequence[str]:
        """The CPUs that the offer's nodes may have, as far as they are known."""

    @abstractmethod
    def create(self, cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> Sequence[Host]:
        """Returns the one host through which the site is reached. Nothing is allocated until `submit`."""

    @abstractmethod
    def batch_script(self, cluster: Cluster) -> str:
        """Returns the very script that `submit` sends, to run in the cluster's folder. The site is not contacted."""

    @abstractmethod
    def submit(self, cluster: Cluster, reporter: Reporter) -> None:
        """Returns once the site has accepted the job. While that job lasts, repeating it submits no other.

        Raises SubmissionRefusedError only if it is certain that no job was made.
        """


class SubmissionRefusedError(SkyError):
    """The site refused the job. The message gives the site's reason."""
