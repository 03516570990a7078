"""The names and job ids of companion clusters.

Hosts that cannot reach each other cannot share a cluster. A launch of `lab` on such a pool starts `lab` on one group of
hosts, and a companion on each other group: `lab+1`, `lab+2` and so on. No user can give a cluster such a name. Each
companion numbers its jobs in a range of its own, so an id says which queue holds the job.
"""

import re

JOBS_PER_CLUSTER = 10_000_000


def companion_name(name: str, number: int) -> str:
    """Number 0 is the cluster that the user named."""
    return f"{name}+{number}" if number else name


def main_name(name: str) -> str:
    """Returns the name of the cluster that this one accompanies, or its own name."""
    return name.rpartition("+")[0] if companion_number(name) else name


def companion_number(name: str) -> int:
    found = re.fullmatch(r"[^+]+\+([1-9][0-9]{0,3})", name) if "+" in name else None
    return int(found[1]) if found else 0


def first_job_id(name: str) -> int:
    return companion_number(name) * JOBS_PER_CLUSTER + 1


def number_for_job(job_id: int) -> int:
    """Returns the number of the companion whose range holds this id, or 0."""
    return max(0, job_id - 1) // JOBS_PER_CLUSTER
