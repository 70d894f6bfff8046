"""The part of `vllm-images warm` that runs in the image, and the places that it shares with the launcher."""

PROGRAM = "/opt/vllm-images/vllm_tools/image/start/warm/__main__.py"
# As the first argument, this makes the program serve from the stored caches, and store nothing.
PROVE = "--prove"
# HARDWARE/CODE_KEY has a subfolder for each cache, and a record of each warm run in RUNS.
# What only one kind of CPU can run is in a further folder with that CPU's key.
STORE = "/opt/vllm-images/warm"
RUNS = "runs"
FORMAT = 2
# Where the caches lie while an image is warmed. Their files name it, and its length leaves room for any other path.
CACHES = "/tmp/vllm-images-warm".ljust(200, "_")
# A run leaves its REPORT here, and the LAYER that is to be added to STORE.
RESULT, REPORT, LAYER = "/tmp/vllm-images-result", "report.json", "layer"
# The folder of FlashInfer's workspace that holds the stored modules.
MODULES = "warmed"
