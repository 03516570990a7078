"""The life of a cluster.

The commands, in order, are in plan, launch, status, access, autostop, clean, teardown, recover and cost.

What differs by the kind of cluster is in pool, cloud, pods and allocation. Each defines a `lifecycle.Lifecycle`, and
`kinds.lifecycle_of` picks the right one. The steps that they share are in provision, repair and cleanup.

A pool's hosts come and go through hosts, roster, join and absent. attach lets several clients use one cluster.
"""
