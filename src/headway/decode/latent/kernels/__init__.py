"""Device code for latent decoding."""
