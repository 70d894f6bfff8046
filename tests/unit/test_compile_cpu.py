"""The step that compiles the CPU kernels."""

import pytest

from support.tiny_source import write_files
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
