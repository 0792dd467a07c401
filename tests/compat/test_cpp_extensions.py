"""Extension modules that read and write tensors through raw pointers."""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch
from harness import CLOSE, assert_tiled, is_virtual, randn, tiled

# Quick to build, since it needs none of PyTorch's headers. The heavy test uses those.
IN_C = """
#include <Python.h>
static PyObject* negate(PyObject* module, PyObject* tensor) {
    PyObject* base = (PyObject*) Py_TYPE(tensor)->tp_base;  /* whose methods nothing wraps */
    PyObject* address = PyObject_CallMethod(base, "data_ptr", "O", tensor);
    if (!address) return NULL;
    double* values = PyLong_AsVoidPtr(address);
    long count = PyLong_AsLong(PyObject_CallMethod(tensor, "numel", NULL));
    for (long i = 0; i < count; i++) values[i] = -values[i];
    Py_RETURN_NONE;
}
static PyObject* enlarge(PyObject* module, PyObject* tensor) {
    PyObject* result = PyObject_CallMethod(tensor, "new_ones", "i", 1 << 20);
    return result && negate(module, result) ? result : NULL;
}
static PyMethodDef methods[] = {
    {"enlarge", enlarge, METH_O, "enlarge(arg0: torch.Tensor) -> torch.Tensor"},
    {"negate", negate, METH_O, "negate(arg0: torch.Tensor) -> None"}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "raw", NULL, 0, methods};
PyMODINIT_FUNC PyInit_raw(void) { return PyModuleDef_Init(&definition); }
"""
IN_CPP = """
torch::Tensor product(torch::Tensor a, torch::Tensor b) {
    a = a.contiguous(), b = b.contiguous();
    auto result = torch::zeros_like(a);
    double *x = a.data_ptr<double>(), *y = b.data_ptr<double>(), *z = result.data_ptr<double>();
    for (int64_t i = 0; i < a.numel(); i++) z[i] = x[i] * y[i];
    return result;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("is built with Linux's C compiler")
    path = tmp_path_factory.mktemp("extension") / "raw.so"
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        "-o",
        path,
        "-I",
        sysconfig.get_path("include"),
    ]
    subprocess.run(command, input=IN_C, text=True, check=True)
    return path


def load(path):
    spec = importlib.util.spec_from_file_location("raw", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("room", [None, 0])
@pytest.mark.parametrize("imported", ["before", "inside"])
def test_an_extension_reads_and_writes_current_values(imported, room, library, monkeypatch):
    x = randn(40, 40)
    want = x * 2, -x, -3 * x
    if imported == "before":
        monkeypatch.setitem(sys.modules, "raw", raw := load(library))
    with tiled(room=room):
        raw = raw if imported == "before" else load(library)
        holder = type("Layer", (), {"negate": raw.negate})()
        earlier, virtual = x * 2, x * 3
        assert is_virtual(earlier)
        assert is_virtual(virtual)
        raw.negate(x)
        holder.negate(virtual)
    torch.testing.assert_close((earlier, x, virtual), want, rtol=0, atol=0)
    assert type(raw.negate) is type(len)


def test_a_result_that_outgrows_the_arguments_gets_room(library):
    with tiled(1 << 20, room=10 << 20):
        idle = [torch.ones(1 << 15, dtype=torch.float64) for _ in range(32)]
        assert not any(map(is_virtual, idle))
        result = load(library).enlarge(randn(1))
        assert sum(map(is_virtual, idle)) >= 24
        assert result.sum() == -(1 << 20)


@pytest.mark.heavy
@pytest.mark.parametrize("room", [None, 0])
def test_a_real_extension_in_an_autograd_function(room, tmp_path_factory):
    from torch.utils.cpp_extension import load_inline

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return module.product(x, x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * module.product(grad, *ctx.saved_tensors)

    def gradient(square):
        return torch.autograd.grad(square(torch.conv2d(x, weight)).tanh().sum(), weight)

    x, weight = randn(2, 3, 20, 20), (randn(4, 3, 3, 3) / 9).requires_grad_()
    want, folder = gradient(torch.square), tmp_path_factory.getbasetemp()
    with tiled(1000, room=room) as run:
        module = load_inline(
            "raw_product", IN_CPP, functions="product", build_directory=str(folder),
            extra_cflags=["-O0"],
        )  # fmt: skip
        got = gradient(Square.apply)
    assert_tiled(run.report(), "convolution convolution_backward")
    torch.testing.assert_close(got, want, **CLOSE)
