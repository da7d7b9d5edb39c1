"""Float32 on the tensor cores of Hopper."""
