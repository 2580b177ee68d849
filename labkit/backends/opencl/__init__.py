"""OpenCL C, run through pyopencl."""
