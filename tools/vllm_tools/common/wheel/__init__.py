"""The steps from vLLM's release, or a user's source, to the files of its layers."""
