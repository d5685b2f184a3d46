"""NVIDIA GPUs, through the driver API, NVRTC and cuBLAS."""

INSTALL = "Run: pip install 'fusile[cuda]'"
