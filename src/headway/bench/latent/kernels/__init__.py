"""Device code of the benchmark itself."""
