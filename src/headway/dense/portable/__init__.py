"""Dense kernels in Triton, for sm_80 and later."""
