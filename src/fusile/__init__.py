"""NumPy-style code as fused kernels on CUDA, OpenCL and the CPU."""
