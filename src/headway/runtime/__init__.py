"""The host side that every operator shares: compiling, launching, and PyTorch's dispatcher."""
