"""The step that compiles the CPU kernels."""

from types import SimpleNamespace

import pytest

from support.tiny_source import write_files
from vllm_tools.common.kernels import cpu
from vllm_tools.spec.errors import ToolError
from vllm_tools.steps import compile_cpu


@pytest.mark.parametrize(
    ("file", "given", "right"), [("CMakeLists.txt", "yes", "no"), ("lib/libdnnl.so.3", "no", "yes")]
)
def test_a_label_that_names_the_wrong_onednn_is_refused(tmp_path, monkeypatch, file, given, right):
    write_files(tmp_path, {file: ""})
    monkeypatch.setattr(compile_cpu, "ONEDNN", tmp_path)
    monkeypatch.setattr(compile_cpu, "read_slice", lambda: {"workaround": given})
    with pytest.raises(ToolError, match=f"set ONEDNN_WORKAROUND={right}"):
        compile_cpu.main()


@pytest.mark.parametrize("kernels", [["_C"], ["_C", "_C_SVE128", "_C_SVE256"]])
def test_on_arm_every_extension_that_vllm_may_load_is_compiled(monkeypatch, kernels):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    project = SimpleNamespace(extensions=lambda: [*kernels, "fs_io_C", "spinloop"])
    assert sorted(cpu.extensions(project, ["avx2"])) == project.extensions()
