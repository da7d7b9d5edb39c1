"""What the self-test and the benchmark share."""
