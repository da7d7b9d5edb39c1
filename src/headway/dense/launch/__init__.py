"""From a plan to its kernels' arguments."""
