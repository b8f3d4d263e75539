"""A Ray cluster on loopback. Prints its address. A line on stdin kills the second node, and its end the rest."""

import os
import sys

from ray_guard import guarded

os.environ |= {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_TMPDIR": sys.argv[1],
    "RAY_worker_niceness": "0",
    "RAY_health_check_initial_delay_ms": "0",  # so that a killed node is given up within seconds
    "RAY_health_check_period_ms": "1000",
}
os.environ.pop("CUDA_VISIBLE_DEVICES", None)

with guarded():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # The dashboard of a cluster's head posts a report even with usage stats off.
    assert Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    small = {"object_store_memory": 100 * 2**20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "num_gpus": 2, **small})
    try:
        second = cluster.add_node(num_cpus=1, **small)
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
            print("killed", flush=True)
    finally:
        cluster.shutdown()
