"""The CPU as a device: LLVM for kernels, a pool of threads for queues, OpenBLAS for products."""
