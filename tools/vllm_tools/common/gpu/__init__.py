"""What the CUDA images know about GPUs and their driver. The doctor uses it too, so it runs on Python 3.10."""
