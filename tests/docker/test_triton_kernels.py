"""vLLM's vendored triton_kernels provides everything that vLLM's source imports from it."""

import json

import pytest

pytestmark = pytest.mark.cuda

# vLLM supports three generations of the package, and imports these only from the ones it does not vendor.
OTHER_GENERATIONS = {
    "triton_kernels.matmul": "3.8 renamed matmul_ogs",
    "triton_kernels.matmul_details.opt_flags": "3.8 renamed matmul_ogs_details",
    "triton_kernels.tensor_details.bitmatrix": "new in 3.6",
    "triton_kernels.tensor_details.bitmatrix_details.sum_bitmatrix_rows": "new in 3.6",
}

IMPORT_WHAT_VLLM_IMPORTS = """
import ast, importlib, json, pathlib, sys
import vllm
from vllm.utils.import_utils import has_triton_kernels

found = has_triton_kernels()
used = set()
for path in pathlib.Path(vllm.__file__).parent.rglob("*.py"):
    if b"triton_kernels" in (source := path.read_bytes()):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                used.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                used.add(node.module)
errors = {}
for name in sorted(name for name in used if name.startswith("triton_kernels.")):
    try:
        importlib.import_module(name)
        errors[name] = None
    except Exception as error:
        errors[name] = repr(error)
print(json.dumps({"found": found, "file": sys.modules["triton_kernels"].__file__, "errors": errors}))
"""


def test_every_submodule_that_vllm_uses_imports_from_the_vendored_copy(containers, client, any_image):
    if client.images.get(any_image).labels["vllm-images.triton-kernels"] != "vendored":
        pytest.skip("this image overrides triton_kernels from the wheelhouse")
    result = containers.python(any_image, IMPORT_WHAT_VLLM_IMPORTS)
    assert result.code == 0, result.output
    outcome = json.loads(result.stdout.splitlines()[-1])
    assert outcome["found"]
    assert outcome["file"].endswith("/vllm/third_party/triton_kernels/__init__.py")
    errors = outcome["errors"]
    assert errors.keys() >= {f"triton_kernels.{name}" for name in ("matmul_ogs", "routing", "swiglu")}
    assert {name: error for name, error in errors.items() if error and name not in OTHER_GENERATIONS} == {}
