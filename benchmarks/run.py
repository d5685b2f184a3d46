"""Times the workloads on Fusile beside its peers, in one process, and checks every result.

    python benchmarks/run.py                       # the default device, and the peers that suit it
    python benchmarks/run.py --device cpu gelu     # some cases
    python benchmarks/run.py --table awkward --peers jax,torch

Each result is compared with that of the first peer that can compute it.
"""

import argparse
import itertools
import json
import math
import sys
import time
from functools import cache, partial
from pathlib import Path

import awkward
import libraries
import numpy as np
import patterns
import workloads
from harness import geometric_mean, seconds_per_call

import fusile as fs

#: Cases whose time is the host's, so that more calls make a round.
SMALL_FLOATS = 1 << 20


def main_table(shrink):
    forward = {name: (*case, 0) for name, case in workloads.cases(shrink).items()}
    return {name: (*case, "float32") for name, case in (forward | workloads.gradient_cases(shrink)).items()}


def square_products(shrink):
    sides = [side // shrink for side in (1024, 4096)]
    return {f"matmul_{n}": (workloads.bmm, [(n, n)] * 2, 3 * n * n, 0, "float32") for n in sides}


TABLES = {"main": main_table, "awkward": awkward.cases, "patterns": patterns.cases, "matmul": square_products}


@cache
def uniform():
    return np.random.default_rng(0).random(1 << 28, np.float32)


def inputs_for(shapes, dtype):
    """Uniform in [0, 1): different stretches of one long draw."""
    ends = itertools.accumulate(map(math.prod, shapes), initial=0)
    stretches = [uniform()[start:stop] for start, stop in itertools.pairwise(ends)]
    return [x.reshape(shape).astype(dtype, copy=False) for x, shape in zip(stretches, shapes, strict=True)]


def sample(library, result):
    """About a million evenly spread elements of each part of a result."""
    parts = [
        part.reshape(-1) if part.shape else part
        for part in (result if isinstance(result, tuple) else [result])
    ]
    if isinstance(library, libraries.PyOpenCL):
        parts, library = [part.get() for part in parts], libraries.NumPy()
    return [library.to_host(part[:: part.shape[0] >> 20 | 1] if part.shape else part) for part in parts]


def error(found, expected):
    """The relative error in norm; for indices, which a tie may flip, the share that differs."""
    if found.dtype.kind == "i":
        return np.mean(found != expected)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def measure(library, case, hosts):
    f, _, floats, differentiated, _ = case
    function = library.function(f, differentiated)
    if function is None:
        return None
    args = [library.from_host(x) for x in hosts]
    library.wait(args)
    call = partial(function, *args)
    start = time.perf_counter()
    result = call()
    library.wait(result)
    first = time.perf_counter() - start
    calls = 100 if floats < SMALL_FLOATS else 1 if isinstance(library, libraries.NumPy) else 10
    row = {"first": first, "values": sample(library, result)}
    del result
    row["seconds"] = seconds_per_call(call, library.wait, calls)
    row["peak"] = library.peak_bytes(call)
    library.release()
    return row


def copy_bandwidth(candidates, shrink):
    """Bytes read plus bytes written a second in a large copy, by whichever library is fastest at it."""
    (host,) = inputs_for([((1 << 28) // shrink,)], "float32")
    times = []
    for library in candidates:
        if type(library) in (libraries.Fusile, libraries.CuPy, libraries.NumPy):
            source, target = library.from_host(host), library.from_host(host.copy())
            copy = partial(target.__setitem__, ..., source)
            times.append(seconds_per_call(copy, lambda _, library=library, x=target: library.wait(x)))
    return 2 * host.nbytes / min(times)


def run_case(name, case, fusile, peers):
    hosts = inputs_for(case[1], case[4])
    rows = {"fusile": measure(fusile, case, hosts)}
    with fs.profile() as profile:
        fusile.wait(fusile.function(case[0], case[3])(*[fusile.from_host(x) for x in hosts]))
    rows["fusile"]["launches"] = len(profile.launches)
    if name == "mlp_grad":
        rows["fs.jit"] = measure(libraries.Fusile(fusile.device, replay=True), case, hosts)
    ours = list(rows)
    for peer, library in peers.items():
        try:
            rows[peer] = measure(library, case, hosts)
        except Exception as failure:
            if not isinstance(library, libraries.PyOpenCL) or isinstance(failure, ImportError):
                raise
    rows = {who: row for who, row in rows.items() if row}
    values = {who: row.pop("values") for who, row in rows.items()}
    expected = next((values[peer] for peer in peers if peer in values), None)
    for who in ours if expected else ():
        rows[who]["error"] = max(float(error(*pair)) for pair in zip(values[who], expected, strict=True))
    return rows


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--device", help="default: the best one")
    parser.add_argument("--table", choices=TABLES, default="main")
    parser.add_argument(
        "--peers", help="of numpy, cupy, torch, compile, jax, pyopencl, another Fusile device, or none"
    )
    parser.add_argument("--shrink", type=int, help="divides the sizes; default: 1 on a GPU, 8 on the CPU")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser.parse_args()


def main(options, device):
    on_gpu = not device.name.startswith("cpu")
    shrink = options.shrink or (1 if on_gpu else 8)
    names = options.peers or ("torch,cupy,compile,jax" if on_gpu else "numpy,jax")
    peers = {name: libraries.make(name, on_gpu) for name in names.split(",") if name != "none"}
    table = TABLES[options.table](shrink)
    bandwidth = copy_bandwidth([libraries.Fusile(device), *peers.values()], shrink)
    print(f"{device!r}, copy bandwidth {bandwidth / 1e9:.0f} GB/s; times in µs, first calls in ms")
    columns = ["fusile", *peers, "ratio", "of copy", "kernels", "first", "memory", "error"]
    print(f"{'':17}" + "".join(f"{column:>9}" for column in columns))

    results, ratios, wrong = {}, [], []
    for name in options.cases or table:
        rows = results[name] = run_case(name, table[name], libraries.Fusile(device), peers)
        best = min((rows[peer]["seconds"] for peer in peers if peer in rows), default=np.nan)
        for who in ("fusile", "fs.jit")[: 1 + ("fs.jit" in rows)]:
            row, eager_peak = rows[who], rows.get("torch", {}).get("peak")
            cells = [f"{r['seconds'] * 1e6:.1f}" if r else "-" for r in (row, *map(rows.get, peers))]
            cells += [
                f"{row['seconds'] / best:.2f}",
                f"{4 * table[name][2] / row['seconds'] / bandwidth:.0%}",
            ]
            cells += [rows["fusile"]["launches"], f"{row['first'] * 1e3:.0f}"]
            cells += [
                f"{row['peak'] / eager_peak:.2f}" if eager_peak else "-",
                f"{row.get('error', np.nan):.0e}",
            ]
            print(
                f"{name if who == 'fusile' else '  with fs.jit':17}" + "".join(f"{c:>9}" for c in cells),
                flush=True,
            )
            if "error" in row and not row["error"] < (1e-2 if table[name][4] == "float16" else 1e-4):
                wrong.append(name)
        ratios += [] if np.isnan(best) else [rows["fusile"]["seconds"] / best]

    if ratios:
        print(f"undecorated ratios: geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    for who in ("fusile", *peers):
        firsts = [rows[who]["first"] for rows in results.values() if who in rows]
        print(f"median first call, {who}: {np.median(firsts) * 1e3:.1f} ms")
    if options.json:
        options.json.write_text(
            json.dumps({"device": repr(device), "bandwidth": bandwidth, "cases": results})
        )
    return f"wrong results: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    chosen = arguments()
    with fs.default_device(fs.device(chosen.device)):
        sys.exit(main(chosen, fs.device(chosen.device)))
