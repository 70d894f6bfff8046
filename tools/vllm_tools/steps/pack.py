"""Packs vLLM's wheel into /out/wheel, and sorts its installed files into /out/binaries and /out/python."""

from vllm_tools.steps import OUT, read_slice
from vllm_tools.wheel.assemble import assemble
from vllm_tools.wheel.layers import split_into_layers


def main() -> None:
    (OUT / "wheel").mkdir(parents=True)
    assemble(read_slice(), OUT / "wheel")
    split_into_layers(next(OUT.glob("wheel/*.whl")))
