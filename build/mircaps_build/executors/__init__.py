"""Where a step runs: in this process, in a process for each of this machine's GPUs, or on a Ray cluster.

with open_executor(ray, device) as executor, executor.start(step, needs) as workers:
    workers.run(items, keep, finished)

Workers only read images. Their results come back to this process, which alone writes to the folder.
"""

from contextlib import AbstractContextManager, nullcontext

from mircaps_build.executors.interface import Announce, Executor, Needs, Step, Workers
from mircaps_build.executors.machine import Machine
from mircaps_build.extras import require_extra

__all__ = ["Announce", "Executor", "Needs", "Step", "Workers", "open_executor"]


def open_executor(ray: str | None = None, device: str | None = None) -> AbstractContextManager[Executor]:
    """`ray` is a cluster's address, and `device` the user's choice of one, if any."""
    if ray is None:
        return nullcontext(Machine(device))
    require_extra("ray", "--ray")
    from mircaps_build.executors.cluster import joined_cluster

    return joined_cluster(ray, device)
