"""Compiles the CUDA extensions of vLLM itself. Those of its external projects stay as they were released."""
