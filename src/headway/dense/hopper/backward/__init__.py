"""The persistent backward."""
