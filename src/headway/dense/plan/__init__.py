"""From a problem and a card to kernels and tiles."""
