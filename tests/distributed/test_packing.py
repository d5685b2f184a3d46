"""The kernel that puts small arrays in one buffer. Jobs on OpenCL never reach its schedule for GPUs."""

import numpy as np
from checks import draw, launches

import fusile as fs
from fusile._core.array import own
from fusile._primitives.collectives.parcels import parcels_for


def test_arrays_come_out_of_a_parcel_as_they_went_in(device):
    hosts = [draw((3, n), np.complex128, seed=n) for n in [5000, *range(1, 40)]]
    arrays = fs.to_device(hosts, device)
    (parcel,) = parcels_for(tuple(x.dtype for x in arrays), tuple(x.shape[1:] for x in arrays), gpu=True)
    with fs.profile() as profile:
        memory = parcel.packed(device._engine, [x._value.memory for x in arrays], rows=3)
    assert len(profile.launches) == 2
    found = [own(node) for node in parcel.unpacked(memory, (3,))]
    assert launches(found) == ["unpack"] * 2
    assert np.array_equal(np.concat(fs.to_numpy(found), axis=1), np.concat(hosts, axis=1))
