"""Turns a submission into one that a cluster of release 1 accepts."""

from msgspec import structs

from sky.model.cluster import Cluster
from sky.model.errors import InvalidInputError
from sky.model.jobs import GRACE_SECONDS, LOG_LIMIT, JobSpec, UsagePolicy
from sky.model.reporter import Reporter
from sky.model.shell import encode_text
from sky.protocol.messages import Submit
from sky.state.cache import Notices
from sky.state.config import ClusterSettings


def for_release_1(request: Submit, cluster: Cluster, settings: ClusterSettings, reporter: Reporter) -> Submit:
    """Refuses what the job could not run without, warns of what is merely ignored, and drops the newer fields."""
    spec = request.spec
    policy = spec.usage_policy or UsagePolicy()
    needed = {
        "--on-end": spec.on_end and spec.on_end != encode_text(settings.on_end or ""),
        "--enforce-limits": (policy.enforces_cpus or policy.enforces_memory) and not settings.enforce_limits,
        "--after-any": spec.after_any,
        "--host": spec.hosts,
        "--exclude-host": spec.excluded_hosts,
        "--preemptible": spec.is_preemptible,
        "jobs with a terminal": spec.console and spec.console.has_terminal,
    }
    if lacking := [name for name, is_needed in needed.items() if is_needed]:
        raise InvalidInputError(cluster.upgrade_advice(f"lacks {' and '.join(lacking)}"))
    asked = {
        "on_end": spec.on_end is not None,
        "idle_gpu_warning": policy.idle_gpu_warning != UsagePolicy().idle_gpu_warning,
        "idle_gpu_limit": policy.idle_gpu_limit is not None,
        "end_over_share": policy.ends_over_share,
        "enforce_limits": policy.enforces_cpus or policy.enforces_memory,
        "share_busy_gpus": spec.shares_busy_gpus,
        "the grace period": spec.grace_seconds != GRACE_SECONDS,
        "log_limit": spec.log_limit != LOG_LIMIT,
        "--force-setup": spec.force_setup,
    }
    if lost := [name for name, is_asked in asked.items() if is_asked]:
        warning = cluster.upgrade_advice(f"ignores {' and '.join(lost)}")
        # A flag is warned of every time. A setting in config.yaml comes with every job, so it is warned of once.
        has_flag = spec.force_setup or spec.grace_seconds != settings.grace_period
        with Notices(cluster.id) as notices:
            if notices.is_new(warning) or has_flag:
                reporter.warn(warning)
    known = JobSpec.__struct_fields__[: JobSpec.__struct_fields__.index("command")]
    return structs.replace(request, spec=JobSpec(**{name: getattr(spec, name) for name in known}), shell=None)
