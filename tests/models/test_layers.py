"""Layers that hand their weights to kernels of their own, and layers that run on device tensors."""

import copy
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import aimdo
from aimdo.backends.tensors import tensor_at
from tests.support import LAYER, WIDTH, allow, inputs, offloaded, uploads

# It reads a tensor's memory as any extension does. Headers for more than that take half a minute to compile.
EXTENSION = """
#include <Python.h>
#include <c10/core/TensorImpl.h>
static PyObject* address(PyObject*, PyObject* tensor) {
    PyObject* number = PyObject_GetAttrString(tensor, "_cdata");
    auto* impl = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(number));
    Py_DECREF(number);
    try {
        return PyLong_FromVoidPtr(impl->mutable_data());
    } catch (const c10::Error& error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what_without_backtrace());
    }
}
static PyMethodDef methods[] = {{"address", address, METH_O, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "aimdo_test_extension", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_aimdo_test_extension() { return PyModule_Create(&definition); }
"""


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    headers, root = Path(sysconfig.get_path("include")), Path(torch.__file__).parent
    if sys.platform != "linux" or not shutil.which("g++") or not (headers / "Python.h").exists():
        pytest.skip("needs g++ and Python's headers, on Linux")
    library = tmp_path_factory.mktemp("extension") / "extension.so"
    paths = [f"-I{headers}", f"-I{headers.parent}", f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", *paths, "-lc10", "-o", library]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("aimdo_test_extension", library))


@pytest.fixture(params=["data_ptr", "extension"])
def address_of(request):
    if request.param == "data_ptr":
        return lambda tensor: tensor.data_ptr()
    address = request.getfixturevalue("extension").address
    return lambda tensor: address(tensor)


def at(address, like):
    """Stands for a kernel, which knows a tensor only by its address."""
    return tensor_at(like.device, int(address), like.nbytes, like.dtype, like.shape, like.stride())


class Kernel(nn.Module):
    def __init__(self, address_of, watch=lambda: None):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 32, requires_grad=False)
        self.address_of, self.watch = address_of, watch

    def forward(self, x):
        view = self.weight.t()
        product = x @ at(self.address_of(view), view)
        self.watch()
        return product


class Fused(nn.Module):
    """It gives its children's weights to a kernel, and never calls them."""

    def __init__(self, address_of, watch):
        super().__init__()
        self.inner, self.address_of, self.watch = nn.Linear(WIDTH, WIDTH), address_of, watch

    def forward(self, x):
        product = x @ at(self.address_of(self.inner.weight), self.inner.weight)
        self.watch()
        return product


@pytest.mark.parametrize("layer", [Kernel, Fused])
def test_a_kernels_weight_is_pinned_for_its_layer_only(pager, address_of, layer):
    pins, x = [], inputs(pager)
    layers = [layer(address_of, lambda: pins.append(pager.stats().pinned_pages)) for _ in range(6)]
    model, reference = offloaded(pager, nn.Sequential(*layers), share=0.5)
    for mode in torch.enable_grad, torch.no_grad, torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            assert torch.equal(model(x), reference(x))
    assert max(pins) * pager.vbars[0].page_size == LAYER
    assert pager.stats().pinned_pages == 0 and sys.getprofile() is None
    model(x), model(x)
    assert uploads(pager, lambda: model(x)) == 3 * LAYER
    with torch.enable_grad():
        assert torch.equal(model[5](x), reference[5](x))  # outside a call of the model


def test_a_layer_is_watched_within_another_that_is(pager, extension):
    class Outer(Kernel):
        def forward(self, x):
            return self.inner(x) @ self.weight

    model, x = Outer(None), inputs(pager)
    model.inner = Kernel(extension.address)
    model, reference = offloaded(pager, model)
    assert torch.equal(model(x), reference(x)) and sys.getprofile() is None


def test_after_its_layer_an_extension_gets_an_error_again(pager, extension):
    model = aimdo.offload(Kernel(extension.address), device=pager.device)
    model(inputs(pager))
    with pytest.raises(RuntimeError, match=r"bypasses torch's dispatcher|data pointer"):
        extension.address(model.weight)


def test_an_address_that_a_layer_gives_away_lasts_while_it_is_kept(pager):
    class Giver(Kernel):
        def forward(self):
            return self.weight.data_ptr() + 0

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.giver = Giver(None)

        def forward(self, x):
            address = self.giver()
            pager.vbars[0].evict("1GiB")
            return x @ at(address, torch.empty(WIDTH, WIDTH, device=x.device))

    (model, reference), x = offloaded(pager, Parent()), inputs(pager)
    assert all(torch.equal(model(x), reference(x)) for _ in range(5)) and pager.stats().pinned_pages == 0


def test_a_kernel_can_read_a_weight_in_the_backward_pass(pager, address_of):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(weight)
            return x @ at(address_of(weight), weight)

        @staticmethod
        def backward(context, gradient):
            (weight,) = context.saved_tensors
            view = weight.t()
            return gradient @ at(address_of(view), view), None

    class Layer(Kernel):
        def forward(self, x):
            return Product.apply(x, self.weight)

    pair, x = offloaded(pager, nn.Sequential(Layer(None), Layer(None)), share=0.5), inputs(pager).requires_grad_()
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(each(x).square().sum(), x)[0] for each in pair)
    assert torch.equal(ours, theirs) and pager.stats().pinned_pages == 0


def test_what_a_kernel_writes_to_a_buffer_is_kept(pager, address_of):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.ones(WIDTH, WIDTH))

        def forward(self):
            at(address_of(self.counts), self.counts).add_(1)

    model, _ = offloaded(pager, Counter(), share=0)
    for _ in range(4):
        model()
    assert torch.equal(model.counts.cpu(), torch.full((WIDTH, WIDTH), 5.0))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8), requires_grad=False)

    def forward(self, x, habit=lambda layer: None):
        return x @ self.weight.float(), habit(self)


def keep(layer):
    layer.kept = layer.weight.t()[5]


HABITS = {
    "returns it": lambda layer: layer.weight,
    "returns a view": lambda layer: layer.weight.view(torch.uint8)[3],
    "keeps a view": keep,
    "edits it": lambda layer: layer.weight[2].add_(1).sum(),
    "edits its data": lambda layer: layer.weight.data.neg_().sum(),
    "assigns data": lambda layer: setattr(layer.weight, "data", layer.weight + 1),
    "assigns a view": lambda layer: setattr(layer.weight, "data", layer.weight.t()),
    "replaces it": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1, False)),
}


@pytest.mark.parametrize("back_end", ["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("habit", HABITS)
def test_a_layer_on_device_tensors_may_change_its_ways(pager, habit):
    pair, x = offloaded(pager, Packed()), inputs(pager)
    results = []
    for model in pair:
        model(x), model(x)
        _, extra = model(x, HABITS[habit])
        aimdo.release(pair[0])  # which unmaps the addresses that the layer has had
        results.append([each for each in (extra, getattr(model, "kept", None)) if each is not None])
        results[-1] += [model(x)[0], model(x)[0], model.weight]
    assert all(map(torch.equal, *results))


def test_an_exception_leaves_neither_pins_nor_device_tensors(pager):
    (model, reference), x, seen = offloaded(pager, Packed()), inputs(pager), []
    weight = model.weight
    model(x)
    with pytest.raises(ZeroDivisionError):
        model(x, lambda layer: (seen.append(layer.weight[1]), 1 / 0))
    assert model.weight is weight and pager.stats().pinned_pages == 0
    aimdo.release(model)
    assert torch.equal(seen[0], reference.weight[1]) and torch.equal(model(x)[0], reference(x)[0])


def test_a_state_dict_from_another_thread_waits_for_the_layer(pager):
    (model, reference), x, states = offloaded(pager, Packed()), inputs(pager), []
    thread = threading.Thread(target=lambda: states.append(model.state_dict()))
    model(x)
    model(x, lambda layer: (thread.start(), thread.join(0.05)))
    thread.join()
    aimdo.release(model)
    assert states[0]["weight"].is_cpu and torch.equal(states[0]["weight"], reference.weight.cpu())


def test_packed_weights_that_do_not_fit_together_take_turns(host):
    class Many(nn.Module):
        def __init__(self):
            super().__init__()
            for index in range(8):
                self.register_buffer(f"part{index}", torch.randint(9, (WIDTH, WIDTH), dtype=torch.int32))

        def forward(self):
            return sum(part.sum() for part in self.buffers())

    model, reference = offloaded(host, Many())
    allow(host, 4 * LAYER)
    assert all(torch.equal(model(), reference()) for _ in range(3))


def test_only_the_picked_one_of_packed_experts_is_uploaded(pager):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("stack", torch.randint(9, (4, WIDTH, WIDTH), dtype=torch.int8))

        def forward(self, x, pick):
            return x @ self.stack[pick].float()

    model, x = offloaded(pager, Experts(), share=0)[0], inputs(pager)
    assert [uploads(pager, lambda pick=pick: model(x, pick)) for pick in range(3)] == [WIDTH**2] * 3


@pytest.mark.gpu
def test_a_triton_kernel_runs_when_half_fits(cuda):
    pytest.importorskip("triton")
    from tests.models.triton_kernel import row_products

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4096, 4096) / 64)

        def forward(self, x):
            output = torch.empty_like(x)
            row_products[(4096,)](x, self.weight, output, WIDTH=4096)
            return output

    model, x = nn.Sequential(*(Layer() for _ in range(12))), torch.randn(4096, device="cuda")
    expected = copy.deepcopy(model).cuda()(x)
    aimdo.offload(model)
    allow(cuda, 6 * model[0].weight.nbytes)
    for mode in torch.no_grad, torch.no_grad, torch.enable_grad, torch.inference_mode:
        with mode():
            assert torch.equal(model(x), expected)
    assert cuda.stats().pinned_pages == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_layer_that_switches_grad_on_keeps_no_device_memory_in_its_graph(host, dtype):
    class Force(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(256, 256))
            self.register_buffer("packed", torch.ones(256, 256, dtype=dtype))

        def forward(self, x):
            with torch.enable_grad():
                return x @ self.weight + self.packed.sum()

    reference = nn.Sequential(*(Force() for _ in range(8)))
    model, x = aimdo.offload(copy.deepcopy(reference), device="cpu"), torch.randn(2, 256)
    for each in model, reference:
        *_, output = (each(x) for _ in range(4))
        aimdo.release(model)
        output.backward(torch.ones_like(output))
    assert torch.equal(model[0].weight.grad, reference[0].weight.grad)
