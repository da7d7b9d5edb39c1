"""The persistent forward."""
