"""What the launcher predicts from the wheel's headers is what the real driver does in the doctor."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from vllm_tools.common.gpu import compat, driver
from vllm_tools.image.start import arguments, check_gpu
from vllm_tools.image.start.findings import Start, message
from vllm_tools.image.start.system import System
from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes import PROBES
from vllm_tools.image.verify.doctor.runner import run_probes


def counts(text):
    return sorted(re.findall(r"\d+ of \d+ units of \w+", text))


@pytest.mark.parametrize("switch", ["0", "1"], ids=["the host's driver", "forward compatibility"])
def test_the_launcher_and_the_doctor_name_the_same_units(switch, monkeypatch, tmp_path):
    monkeypatch.setenv(compat.SWITCH, switch)
    if switch == "1" and not compat.folder(os.environ):
        pytest.skip("the image was built without --cuda-compat")
    site = str(Path(find_spec("vllm").origin).parents[1])
    start = Start(None, arguments.Options(), os.environ, System(), os.getuid(), site=site)
    predicted = "\n".join(map(message, check_gpu.gpu(start)))

    probes = [probe for probe in PROBES if probe.check == "gpu-code"]
    findings = run_probes(probes, Context("", "cuda", True, str(tmp_path)), timeout=300)
    print(driver.ask({**os.environ, **compat.variables(os.environ)}), predicted, *findings, sep="\n")
    assert counts(" ".join(line for finding in findings for line in finding.details)) == counts(predicted)
    assert ({finding.status for finding in findings} == {"ok"}) == (not counts(predicted))
