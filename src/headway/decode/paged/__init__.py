"""Decoding with grouped heads, from a cache in pages."""
