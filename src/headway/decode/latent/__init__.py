"""Decoding over a cache of latents, as in multi-head latent attention (MLA)."""
