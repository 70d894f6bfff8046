from vllm_tools.errors import run
from vllm_tools.gate.cli import main

run(main)
