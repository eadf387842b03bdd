"""examples/dask_inference.py, on a cluster that loses a worker."""

import os
import subprocess
import sys
from pathlib import Path

from support import served
from support.oracles import assert_close

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


def test_each_worker_loads_the_model_once_and_a_killed_one_loses_nothing():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, str(EXAMPLES)])}
    command = [sys.executable, __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


def models_here():
    """The identity of each model in this process."""
    import gc

    import kernelry as kr

    return os.getpid(), [id(x) for x in gc.get_objects() if isinstance(x, kr.Model)]


def main():
    import psutil
    from dask_inference import Served, local_cluster, submit
    from distributed import Client, wait

    import kernelry as kr

    images = [served.image(seed) for seed in range(24)]
    with local_cluster(workers=2) as cluster, Client(cluster) as client:
        client.register_plugin(Served(kr.load(served.model_bytes())))
        before = dict(client.run(models_here).values())
        for process in (psutil.Process(), *map(psutil.Process, before)):
            assert {socket.laddr.ip for socket in process.net_connections()} == {"127.0.0.1"}

        futures = submit(client, ({"x": x} for x in images[:12]))
        wait(futures)
        # It holds results, and has more tasks on their way.
        (address,) = client.who_has(futures[:1])[futures[0].key]
        victim = client.run(os.getpid, workers=[address])[address]
        futures += submit(client, ({"x": x} for x in images[12:]))
        psutil.Process(victim).kill()
        for x, result in zip(images, client.gather(futures), strict=True):
            assert_close(result["y"], served.expected(x))

        client.wait_for_workers(2, timeout=100)
        after = dict(client.run(models_here).values())
        (survivor,), (newcomer,) = after.keys() & before.keys(), after.keys() - before.keys()
        assert after[survivor] == before[survivor]
        assert len(after[survivor]) == len(after[newcomer]) == 1


if __name__ == "__main__":
    main()
