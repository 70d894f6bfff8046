"""The host side: the `vllm-images` command."""
