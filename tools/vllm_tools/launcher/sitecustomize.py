"""Run by every Python process of the image, through a link at /etc/python3.13/sitecustomize.py.

It keeps caches under /cache when the launcher is bypassed, as in `docker exec python`.
"""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__)))))
try:
    from vllm_tools.launcher import caches
finally:
    del sys.path[0]

caches.configure()

# A program must be able to import a vllm_tools of its own, such as the copy that the doctor brings.
for name in [name for name in sys.modules if name.partition(".")[0] == "vllm_tools"]:
    del sys.modules[name]
