"""vllm-add: adds and changes an image's packages, and keeps its lock true."""
