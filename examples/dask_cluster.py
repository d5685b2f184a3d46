"""Principal components of a tall matrix, with its rows spread over a Dask cluster.

Each chunk is a Fusile array on its worker's device. Dask calls NumPy's functions on the chunks, which
stay on the device, and pickles the partial results that go between workers.

    python examples/dask_cluster.py [--rows 400000] [--device cpu]
"""

import argparse

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import fusile as fs


def variances(samples):
    """The variance along each principal axis. It works on any kind of chunk."""
    squashed = np.tanh(samples)
    centred = squashed - squashed.mean(axis=0)
    covariance = (centred.T @ centred / (len(samples) - 1)).compute()
    return np.linalg.eigvalsh(covariance)[::-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--device", help="of the workers; by default the best that each one has")
    options = parser.parse_args()

    noise = da.random.default_rng(0).standard_normal((options.rows, 32), chunks=(options.rows // 8, 32))
    on_hosts = noise * np.geomspace(2, 0.02, 32)
    on_devices = on_hosts.map_blocks(fs.asarray, device=options.device)

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        found, expected = variances(on_devices), variances(on_hosts)
        print(f"{len(client.nthreads())} workers gave a {type(found).__module__} array on {found.device}")

    print("largest variances:", found[:4])
    np.testing.assert_allclose(fs.to_numpy(found), expected, rtol=1e-6)
    print("NumPy's chunks agree")


if __name__ == "__main__":
    main()
