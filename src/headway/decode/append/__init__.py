"""Rotate new keys, and write them into a cache."""
