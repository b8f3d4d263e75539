"""Ray's own autoscaler on loopback: a head without CPUs, and up to two nodes of one CPU and one GPU as they are needed.

Prints its address, and ends with its stdin. The second argument is the autoscaler's version.
"""

import json
import os
import socket
import sys
from pathlib import Path

import psutil
from ray_guard import guarded

HEAD = "f" * 51 + "00000"
os.environ |= {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_TMPDIR": sys.argv[1],
    "RAY_worker_niceness": "0",
    "RAY_FAKE_CLUSTER": "1",
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD,
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}
if sys.argv[2] == "2":
    os.environ |= {
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD,
        "RAY_NODE_TYPE_NAME": "ray.head.default",
    }
os.environ.pop("CUDA_VISIBLE_DEVICES", None)

with socket.socket() as free:
    free.bind(("127.0.0.1", 0))
    port = free.getsockname()[1]
small = {"object_store_memory": 100 * 2**20}
config = {
    "cluster_name": "growing",
    "max_workers": 2,
    "upscaling_speed": 1.0,
    "idle_timeout_minutes": 10,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "head_node_id": HEAD,
        **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": {"CPU": 1, "GPU": 1, **small}, "node_config": {}, "max_workers": 2},
    },
    **{key: {} for key in ("auth", "file_mounts")},
    **{f"{key}_commands": [] for key in ("initialization", "setup", "head_setup", "worker_setup")},
    **{key: [] for key in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
}
(file := Path(sys.argv[1]) / "autoscaler.json").write_text(json.dumps(config))

with guarded():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # The dashboard of a cluster's head posts a report even with usage stats off.
    assert Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    head = {"num_cpus": 0, "gcs_server_port": port, "autoscaling_config": str(file), "include_dashboard": False}
    try:
        print(Cluster(initialize_head=True, head_node_args=head | small).address, flush=True)
        sys.stdin.read()
    finally:
        for process in psutil.Process().children(recursive=True):
            process.kill()
        os._exit(0)
