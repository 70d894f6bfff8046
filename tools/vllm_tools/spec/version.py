"""The version of vllm-images. It has a module of its own, so that a new one reinstalls nothing."""

VERSION = "0.2.0"
