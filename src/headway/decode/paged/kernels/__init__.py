"""Device code of paged attention."""
