"""Says in words why a job cannot start."""

from collections import Counter

from sky.agent.scheduler.ledger import GpuPool, ResourceLedger
from sky.agent.scheduler.search import Need, Search
from sky.model.demand import describe, describe_cpus
from sky.model.snapshot import list_first

_NUMBERS = ("none", "one", "two", "three", "four", "five", "six", "seven", "eight")
_JOBS_SHOWN = 4


def explain(ledger: ResourceLedger, need: Need, searches: list[Search], num_nodes: int, ends: float) -> str | None:
    """Describes the node that comes nearest, or returns None if the job would not fit on an idle cluster."""
    best: tuple[set[int], list[GpuPool]] | None = None
    for search in searches:
        capable = [
            pool
            for pool in search.pools
            if len(pool.gpus) >= need.count and pool.node.cpus >= need.cpus and pool.node.memory >= need.memory
        ]
        if need.gpu_memory_mib or need.sized_type:
            capable = [pool for pool in capable if len(need.big_enough(pool.gpus)) >= need.count]
        if not capable or (num_nodes > 1 and len({pool.node.index for pool in capable}) < num_nodes):
            continue
        ready = {pool.node.index for pool, _ in search.find(num_nodes, ends)} if num_nodes > 1 else set()
        if best is None or len(ready) > len(best[0]):
            best = ready, [pool for pool in capable if pool.node.index not in ready] if ready else capable
    if best is None:
        return None

    ready, others = best
    up = [pool for pool in others if pool.node.up]
    if up and (num_nodes == 1 or len(ready) + len({pool.node.index for pool in up}) >= num_nodes):
        idle = [len(pool.idle) for pool in up]
        nearest = up[idle.index(max(idle))]
        obstacle = _obstacle(need, nearest, ends)
        if len(ledger.nodes) > 1:
            name = next(node.name for node in ledger.nodes if node.index == nearest.node.index)
            obstacle = f"on {name or f'node {nearest.node.index}'}, {obstacle}"
    else:
        down = {pool.node.index for pool in others if not pool.node.up}
        names = [node.name for node in ledger.nodes if node.index in down and node.name]
        subject = list_first(names, _JOBS_SHOWN) if len(names) == len(down) else _listing("node", sorted(down))
        obstacle = f"{subject} {'is' if len(down) == 1 else 'are'} not ready"
    if ready:
        obstacle = f"{len(ready)} {'has' if len(ready) == 1 else 'have'} space; {obstacle}"
    return f"{describe(need.demand, num_nodes)}: {obstacle}"


def _obstacle(need: Need, pool: GpuPool, ends: float) -> str:
    share = need.share_in(pool)
    holders: list[int] = []
    sharers: list[str] = []
    held = free = 0
    blocked: list[str] = []
    kept: list[str] = []
    excess: list[str] = []
    could_share = 0
    for gpu in need.big_enough(pool.gpus):
        fits = need.shares and need.fits_on(gpu, share)
        if need.shares and not fits:
            excess += gpu.excess
        if gpu.share and not fits:
            if gpu.left_for:
                kept.append(gpu.left_for)
            elif gpu.holders:
                held += 1
                holders += gpu.holders
                sharers += gpu.outside_holders
            else:
                blocked.append(" and ".join(dict.fromkeys(gpu.outside_holders)))
        elif gpu.blocked_by is not None and not (fits and gpu.is_busy and need.uses_busy):
            blocked.append(gpu.blocked_by)
            could_share += fits and gpu.is_busy
        elif ends > gpu.lent_until:
            kept.append(str(gpu.kept_for))
        else:
            free += 1
    if free >= need.count:
        return _cpu_obstacle(need, pool, ends)

    held_by = [(" and ".join([_listing("job", sorted(set(holders))), *dict.fromkeys(sharers)]), held)] if held else []
    if blocked:
        held_by += Counter(blocked).items()
    clauses = [
        f"{_number(count)} by {holder}" if position else f"{_some_are(count)} held by {holder}"
        for position, (holder, count) in enumerate(held_by)
    ]
    clauses += [f"{_some_are(kept.count(job))} reserved for {job}" for job in dict.fromkeys(kept)]
    text = ", ".join(clauses)
    if excess:
        text += f" ({'; '.join(excess[:_JOBS_SHOWN])})"
    if need.gpu_memory_mib and free + could_share >= need.count:
        text += "; `share_busy_gpus: true` under `clusters` in config.yaml lets a new job use the memory that is free"
    return text


def _cpu_obstacle(need: Need, pool: GpuPool, ends: float) -> str:
    node = pool.node
    kept = node.kept if node.kept is not None and ends > node.kept.until else None
    if need.cpus and need.cpus > node.free_cpus - (kept.cpus if kept else 0):
        free, wanted = node.free_cpus, need.cpus
        text = f"{max(free, 0) / 1000:g} of {describe_cpus(node.cpus / 1000)} free"
        holders = {hold.job_id for hold in node.holds if hold.cpus}
    else:
        free, wanted = node.free_memory, need.memory
        text = f"{max(free, 0) / 1000:.4g} of {node.memory / 1000:.4g} GiB of memory free"
        holders = {hold.job_id for hold in node.holds if hold.memory}
    if kept and free >= wanted:
        return f"{text}, but reserved for job {kept.job_id}"
    return f"{text}, the rest held by {_listing('job', sorted(holders))}"


def _listing(noun: str, numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"{noun} {numbers[0]}"
    words = [str(number) for number in numbers[:_JOBS_SHOWN]]
    if len(numbers) > _JOBS_SHOWN:
        words.append(f"{len(numbers) - _JOBS_SHOWN} more")
    return f"{noun}s {', '.join(words[:-1])} and {words[-1]}"


def _number(count: int) -> str:
    return _NUMBERS[count] if count < len(_NUMBERS) else str(count)


def _some_are(count: int) -> str:
    return f"{_number(count)} {'is' if count == 1 else 'are'}"
