"""The lab runs Ray in a process of its own, which inherits this folder's place on the path, and so the guard."""

import sys

if "lab.search.tuner" in " ".join(sys.orig_argv):
    import ray_guard

    ray_guard.guards.append(True)
