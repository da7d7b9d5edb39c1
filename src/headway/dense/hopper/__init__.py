"""Dense kernels in Gluon, for sm_90."""
