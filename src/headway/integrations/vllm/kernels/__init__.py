"""The kernel that the vLLM back end needs beside those of the operators."""
