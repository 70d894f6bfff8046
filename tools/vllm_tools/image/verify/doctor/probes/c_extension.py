"""A Python extension compiles and loads, as torch.compile and Triton need at run time."""

import os
import shlex
import sys
import sysconfig
from collections.abc import Iterator
from importlib import import_module

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes.compiler import compile_with
from vllm_tools.spec.findings import Finding

CHECK = "c-extension"

# Inductor's CPU kernels are C++ with OpenMP, so this is too.
SOURCE = """
#include <Python.h>
#include <omp.h>
#include <vector>

static PyObject *total(PyObject *, PyObject *) {
    std::vector<long> values(6, 7);
    long sum = 0;
    #pragma omp parallel for reduction(+ : sum) num_threads(2)
    for (int i = 0; i < 6; i++) sum += values[i];
    return PyLong_FromLong(sum);
}
static PyMethodDef methods[] = {{"total", total, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "doctor_extension", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_doctor_extension() { return PyModule_Create(&definition); }
"""


def probe(context: Context) -> Iterator[Finding]:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    source, library = context.path("doctor_extension.cpp"), context.path("doctor_extension.so")
    source.write_text(SOURCE)
    flags = ("-shared", "-fPIC", "-fopenmp", f"-I{sysconfig.get_path('include')}")
    compile_with(*compiler, *flags, source, "-o", library)
    if reason := context.why_no_loading():
        yield Finding(CHECK, "skipped", f"compiled but not loaded, since {reason}")
        return
    sys.path.insert(0, context.scratch)
    if (total := import_module("doctor_extension").total()) != 42:
        raise ArithmeticError(f"the compiled extension computed {total} for 6 * 7")
    yield Finding(CHECK, "ok", f"{compiler[0]} built a C++ extension with OpenMP, and it ran")
