"""The part of `vllm-images warm` that runs in the image, and the places that it shares with the launcher."""

PROGRAM = "/opt/vllm-images/vllm_tools/image/start/warm/__main__.py"
# HARDWARE/CODE_KEY has a subfolder for each cache, and a record of each warm run in RUNS.
STORE = "/opt/vllm-images/warm"
RUNS = "runs"
FORMAT = 2
# Where the caches lie while an image is warmed. Some of their text files name it.
CACHES = "/tmp/vllm-images-warm"
# What is to be added to STORE.
LAYER = "/tmp/vllm-images-layer"
