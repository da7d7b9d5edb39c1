"""Dense attention: training, prefill and decoding over q, k and v."""
