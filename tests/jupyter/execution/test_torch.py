"""Real training. Each test also has a version for a real GPU."""

import pytest

from tests.support.needs import need

SETUP = """
import torch
from torch import nn
X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
y = X.sum(dim=1, keepdim=True)
def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
def train(model, optimizer, rows=slice(None)):
    device, losses = next(model.parameters()).device, []
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(X[rows].to(device)), y[rows].to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
reference = make()
reference_optimizer = torch.optim.Adam(reference.parameters(), lr=0.05)
expected = train(reference, reference_optimizer) + train(reference, reference_optimizer)
def close(a, b):
    return torch.allclose(torch.as_tensor(a), torch.as_tensor(b), atol=1e-4)
"""
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def kernel(_module_kernel, device):
    if device == "cuda":
        import pynvml

        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            pytest.skip("needs a GPU")
    need(modules=["torch"])
    _module_kernel.run("%load_ext nbcluster\nimport nbcluster as nbc\nnbc.init(cpus=2)" + SETUP)
    yield _module_kernel
    _module_kernel.clean_up()


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_made_remotely_looked_at_locally_and_trained_remotely_gives_the_local_losses(kernel, device):
    for place in ("", "-w fit"):
        header = f"%%remote {place} --gpus {int(device == 'cuda')}\n"
        kernel.run(
            f"{header}model = make().to({device!r})\n"
            "optimizer = torch.optim.Adam(model.parameters(), lr=0.05)"
        )
        assert kernel.value("model(X).device.type") == "'cpu'"
        kernel.run(header + "losses = train(model, optimizer)")
        assert "Linear" in kernel.run("print(model)").stdout
        cell = kernel.run(header + "losses += train(model, optimizer)\nmodel[0].weight.device.type")
        assert cell.value == repr(device)
        assert (
            kernel.value("close(losses, expected), close(model[0].weight, reference[0].weight)")
            == "(True, True)"
        )


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_train_with_distributed_data_parallel(kernel, device):
    kernel.run(
        f"%%remote --ranks 2 --gpus {0.5 * (device == 'cuda')}\n"
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        f"model = make().to({device!r})\n"
        "parallel = nn.parallel.DistributedDataParallel(model)\n"
        "optimizer = torch.optim.Adam(parallel.parameters(), lr=0.05)\n"
        "half = slice(dist.get_rank(), None, 2)\n"
        "losses = train(parallel, optimizer, half) + train(parallel, optimizer, half)\n"
        "dist.destroy_process_group()"
    )
    assert kernel.value("close(torch.tensor(list(losses.values())).mean(0), expected)") == "True"
    assert (
        kernel.value("[close(each[0].weight, reference[0].weight) for each in model.values()]")
        == "[True, True]"
    )


@pytest.mark.slow
def test_a_cpu_tensor_travels_out_of_band():
    need(modules=["torch"])
    import torch

    from nbcluster.values import pickling

    tensor = torch.arange(100_000.0)
    pickled = pickling.dumps(tensor)
    assert (len(pickled.data) < 1000, [len(buffer) for buffer in pickled.buffers]) == (True, [400_000])
    assert torch.equal(pickling.loads(pickled), tensor)
