"""Makes a CUDA device take the paths of an older one."""


def pretend(capability):
    """NVRTC knows no "7.6" or "8.1", so it makes PTX for 7.5 or 8.0, which a later GPU's driver finishes."""
    if capability is None:
        return
    from fusile._backends.cuda.backend import CudaBackend

    major, minor = map(int, capability.split("."))
    told = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor, "CLUSTER_LAUNCH": 0}
    real = CudaBackend._attribute
    CudaBackend._attribute = lambda backend, name: told[name] if name in told else real(backend, name)
