"""Starts a script of this folder as the ranks of a job on this machine, which talk over loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent

SETTINGS = {
    "FUSILE_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "UCX_TLS": "self,sm",
    "OMPI_MCA_btl": "^tcp,openib",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}

#: NCCL takes ranks on one GPU only if they seem to be on different machines.
AS_ITS_OWN_MACHINE = ["sh", "-c", 'NCCL_HOSTID=rank-$$ exec "$0" "$@"']


def mpiexec():
    pytest.importorskip("mpi4py", reason="it needs the extra `distributed`")
    found = shutil.which(
        "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    )
    assert found, "mpi4py is installed, but there is no mpiexec"
    return found


def launch(size, device, script, *arguments, **settings):
    """The ended job, with all that it printed as `stdout`. A world of one gets no launcher."""
    command = [sys.executable, FOLDER / script, *map(str, arguments)]
    if size > 1:
        command = [mpiexec(), "-n", str(size), *AS_ITS_OWN_MACHINE, *command]
    paths = [FOLDER.parent, FOLDER.parents[1] / "examples", *filter(None, [os.environ.get("PYTHONPATH")])]
    settings |= {"FUSILE_DEVICE": str(device), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    output = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | SETTINGS | settings, text=True, **output) as job:
        try:
            printed = job.communicate(timeout=240)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # unlike a kill, this lets the launcher end its ranks
            pytest.fail(f"the job hangs:\n{job.communicate()[0]}")
    return subprocess.CompletedProcess(command, job.returncode, printed)
