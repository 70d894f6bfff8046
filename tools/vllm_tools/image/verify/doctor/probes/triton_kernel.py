"""The proof kernel. Triton reads a kernel's source, so it needs a file; importing this needs Triton."""

import triton
import triton.language as tl

BLOCK = 128


# `exp` pulls in the backend's maths library, and several programs start its launcher's threads.
@triton.jit  # type: ignore[untyped-decorator]
def exponential(source, target, length, block: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < length
    tl.store(target + offsets, tl.exp(tl.load(source + offsets, mask=inside)), mask=inside)


def run(device: str) -> None:
    """Launch the kernel, and raise unless it agrees with torch."""
    import torch

    source = torch.linspace(-2, 2, 1000, device=device)
    target = torch.zeros_like(source)
    exponential[(triton.cdiv(len(source), BLOCK),)](source, target, len(source), block=BLOCK)
    torch.testing.assert_close(target, source.exp(), rtol=1e-4, atol=1e-5)


def cubin(capability: int) -> bytes:
    """Compile the kernel for a GPU that need not be there."""
    from triton.backends.compiler import GPUTarget

    signature = {"source": "*fp32", "target": "*fp32", "length": "i32", "block": "constexpr"}
    source = triton.compiler.ASTSource(exponential, signature, {"block": BLOCK})
    return bytes(triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"])
