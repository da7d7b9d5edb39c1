"""What the kernels of every operator share."""
