"""Ray gives its daemons jemalloc only where it finds LD_PRELOAD unset."""

import json

import pytest
from support import case_environment, needs

pytestmark = [pytest.mark.systems, pytest.mark.timeout(900)]


def test_rays_daemons_keep_jemalloc_and_all_are_traced(record, script):
    needs("ip")
    job = script(
        """
        import json, os, pathlib, ray
        ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
        daemons = ray._private.worker._global_node.all_processes
        pids = {name: daemons[name][0].process.pid for name in ("raylet", "gcs_server")}
        pids["worker"] = ray.get(ray.remote(lambda: os.getpid()).remote())
        maps = {name: pathlib.Path(f"/proc/{pid}/maps").read_text() for name, pid in pids.items()}
        print(json.dumps({n: ["libjemalloc" in m, "libmemwhy" in m] for n, m in maps.items()}))
        """,
        python=case_environment("flower-ray:clean") / "bin" / "python",
    )
    run = record(*job, offline=True)
    assert json.loads(run.stdout.splitlines()[-1]) == {
        "raylet": [True, True],
        "gcs_server": [True, True],
        "worker": [False, True],
    }
