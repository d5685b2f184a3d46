"""Any vendor's device, through pyopencl."""
