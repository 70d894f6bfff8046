"""What runs around vLLM in a container: cache locations, start-up checks, init and the health check."""
