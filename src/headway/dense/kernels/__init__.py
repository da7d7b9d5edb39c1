"""Device code for dense attention."""
