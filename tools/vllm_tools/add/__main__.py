from vllm_tools.add.cli import main
from vllm_tools.errors import run

run(main)
