"""A Ray cluster of several nodes on this machine, which talks to nothing but loopback.

with local_cluster(cpus=[1, 1]) as cluster:
    caption(ray=cluster.address)
"""

import os
import secrets
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

# Ray reads these when it is imported. Without the first, it finds its address by aiming a socket at a public one.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

# With every count given, Ray looks for no accelerator, and so asks no cloud about one.
NODE = {"node_ip_address": "127.0.0.1", "num_gpus": 0, "resources": {"TPU": 0}, "include_log_monitor": False}


@contextmanager
def local_cluster(cpus, **environment):
    """A node for each of `cpus`, the first being the head. Only the nodes have the variables of `environment`."""
    from ray._private import ray_constants
    from ray.cluster_utils import Cluster

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this module"
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(paths)

    def add(cpus, **options):
        # The dashboard's server asks cloud metadata addresses where it is, even with the dashboard and statistics off.
        with mock.patch("ray._private.node.Node.start_api_server"), mock.patch.dict(os.environ, environment):
            return cluster.add_node(num_cpus=cpus, **NODE | options)

    # A short path, since Ray's sockets lie under it.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as directory,
        mock.patch.dict(os.environ, RAY_TMPDIR=directory, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex()),
    ):
        cluster = Cluster()
        cluster.add, cluster.directory = add, Path(directory)
        try:
            add(cpus[0], include_dashboard=False, no_monitor=True, dashboard_agent_listen_port=0)
            for count in cpus[1:]:
                add(count)
            yield cluster
        finally:
            cluster.shutdown()


def workers_of(cluster):
    """The processes of this cluster in which a step runs."""
    import psutil

    raylets = [psutil.Process(node.all_processes["raylet"][0].process.pid) for node in cluster.list_all_nodes()]
    found = []
    for process in (child for raylet in raylets for child in raylet.children(recursive=True)):
        try:
            if "".join(process.cmdline()).startswith("ray::RayWorker"):
                found.append(process)
        except psutil.Error:
            continue
    return found
