"""Kinds of arrays on their way to a GPU and back."""

import re

import pytest

from tests.support.accelerator import bytes_moved
from tests.support.needs import need
from tests.support.profiles import text_of

GPU = "%%remote --gpus 1"
KINDS = """
class Tagged(torch.Tensor): pass
class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        self.inner = inner
        return self
    __torch_function__ = torch._C._disabled_torch_function_impl
    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return func(*(each.inner if type(each) is cls else each for each in args), **(kwargs or {}))
def base(device): return torch.arange(24.0, device=device).view(1, 2, 3, 4)
"""
ON_ANY_DEVICE = {
    "bfloat16": "base(device).bfloat16()",
    "booleans, an odd number": "base(device).flatten()[:21] > 5",
    "a strided view": "base(device)[..., 1::2]",
    "channels last": "base(device).contiguous(memory_format=torch.channels_last)",
    "a scalar": "base(device).sum()",
    "empty": "base(device)[:0]",
    "a subclass": "base(device).as_subclass(Tagged)",
    "a wrapper subclass": "Wrapper(base(device))",
}
ON_A_CARD = {
    "sparse": "base(device)[0, 0].to_sparse()",
    "quantized": "torch.quantize_per_tensor(base(device), 0.5, 0, torch.qint8)",
}
"""The stand-in has no such tensors."""


def test_each_kind_of_tensor_is_fetched_to_the_host_and_goes_back_to_a_gpu(gpu_kernel, device):
    gpu_kernel.run(KINDS)
    used = gpu_kernel.value("traffic()")
    for kind, code in (ON_ANY_DEVICE | (ON_A_CARD if device == "cuda" else {})).items():
        gpu_kernel.run(f"{GPU}\ndevice = DEVICE\nx = {code}")
        assert gpu_kernel.value("type(get_ipython().user_ns[chr(120)]).__name__") == "'RemoteVariable'", kind
        gpu_kernel.run(f"device = 'cpu'\nexpected = {code}")
        same = "x.device.type, type(x) is type(expected), repr(x.detach()) == repr(expected.detach())"
        assert gpu_kernel.value(same) == "('cpu', True, True)", kind
        assert gpu_kernel.value(f"{GPU}\nx.device.type") == repr(device), kind
    assert gpu_kernel.value("traffic()") == used


def test_a_notebooks_model_that_a_cell_moves_takes_its_optimizer_along(gpu_kernel):
    step = "model(torch.ones(512, device=model.weight.device)).sum().backward()\noptimizer.step()"
    make = "torch.manual_seed(0)\nmodel = nn.Linear(512, 512)"
    make += "\noptimizer = torch.optim.SGD(model.parameters(), 1)"
    gpu_kernel.run(f"{make}\n{step}\n{step}\nexpected = model.weight\n{make}")
    gpu_kernel.run(f"{GPU}\nmodel.to(DEVICE);")
    gpu_kernel.run(f"{GPU}\n{step}")
    to_device, _ = bytes_moved(gpu_kernel, GPU, step)
    assert to_device < 10_000 and gpu_kernel.value("torch.allclose(model.weight, expected)") == "True"


@pytest.mark.slow
def test_a_jax_array_on_the_cpu_comes_back_at_once(kernel):
    need(modules=["jax"])
    kernel.run(f"{GPU}\nimport jax\nx = jax.device_put(jax.numpy.ones(3), jax.devices('cpu')[0])")
    assert kernel.value("type(get_ipython().user_ns[chr(120)]).__name__") == "'ArrayImpl'"


def test_looking_at_a_model_leaves_it_on_its_gpu_when_a_task_has_been_called(gpu_kernel):
    gpu_kernel.run(
        "@nbc.remote\ndef where(m): return str(m.weight.device)\nwhere.remote(nn.Linear(2, 2)).result()"
    )
    gpu_kernel.run(f"{GPU}\na, b = nn.Linear(2, 2).to(DEVICE), nn.Linear(2, 2).to(DEVICE)")
    gpu_kernel.run("print(a, b)")
    assert gpu_kernel.value(f"{GPU}\na.weight.is_cpu") == "False"


def test_a_cell_without_a_gpu_that_changes_a_model_says_that_it_has_left_its_gpu(gpu_kernel):
    gpu_kernel.run(f"{GPU}\nmodel = nn.Linear(2, 2).to(DEVICE)")
    assert gpu_kernel.run("%%remote\nmodel.training").stderr == ""
    assert "has no GPU and changed `model`" in gpu_kernel.run("%%remote\nmodel.eval()").stderr


@pytest.mark.slow
def test_a_gpus_generator_goes_on_in_a_process_that_has_yet_to_start_the_gpu(monkeypatch):
    """Generators of the CPU stand for the GPUs'. What torch has put off is run as torch would run it."""
    need(modules=["torch"])
    import torch

    from nbcluster.process_state.generators import _Torch

    def start_gpus():
        gpus = (torch.Generator(), torch.Generator())
        monkeypatch.setattr(torch.cuda, "default_generators", gpus)
        monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 2)
        for call, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
            call()
        return gpus

    def draw(gpus):
        return [torch.rand(1, generator=each).item() for each in gpus]

    torch.manual_seed(1)
    torch.cuda.manual_seed_all(2)
    notebook = _Torch().get(torch)
    expected = start_gpus()
    torch.manual_seed(3)
    _Torch().set(torch, notebook)
    first = start_gpus()
    assert draw(first) == draw(expected)
    with monkeypatch.context() as started:
        started.setattr(torch.cuda, "is_initialized", lambda: True)
        after_a_cell = _Torch().get(torch)
    torch.manual_seed(4)
    _Torch().set(torch, after_a_cell)
    assert draw(start_gpus()) == draw(expected)


def test_a_profile_has_the_peak_of_this_cells_tensors(gpu_kernel):
    for floats in (5_000_000, 1_000_000):
        cell = gpu_kernel.run(f"%%remote --gpus 1 -w peak --profile\ntorch.empty({floats}, device=DEVICE);")
        (megabytes,) = re.findall(r"peak GPU memory .*?([\d.]+) MB in torch tensors", text_of(cell))
        assert float(megabytes) == pytest.approx(floats * 4 / 1e6, abs=2.1)  # CUDA's blocks are 2 MiB.


def test_a_model_on_the_gpu_offers_its_parts_to_completion(gpu_kernel):
    gpu_kernel.run(f"{GPU}\nmodel = nn.BatchNorm1d(2).to(DEVICE)\nmodel.head = nn.ReLU()")
    offered = "{'weight', 'running_mean', 'head', 'eval'} <= set(dir(it)), type(it).__name__"
    assert gpu_kernel.value(f"it = globals()['model']\n{offered}") == "(True, 'RemoteVariable')"
