"""Device code for attention over depth, in portable Triton."""
