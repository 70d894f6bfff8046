"""vllm-image.toml: a team's image as one file, with its lock beside it."""
