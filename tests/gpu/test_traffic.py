"""What crosses between a GPU and the host."""

import pytest

from tests.support.accelerator import bytes_moved

GPU = "%%remote --gpus 1"
SIZE = 4 * 4 * (512 * 512 + 512)
MAKE = "model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).to(DEVICE)"
READ = "total = model(torch.ones(512, device=DEVICE)).sum().item()"
CHANGE = "for each in model.parameters(): each.data.add_(1)\ndel each"
IN_USE = "torch.accelerator.memory_allocated()"


def test_a_stored_model_crosses_only_as_far_as_it_changes(gpu_kernel):
    gpu_kernel.run(f"{GPU}\n{MAKE}\nfirst = model[0].weight[0, 0].item()")
    assert sum(bytes_moved(gpu_kernel, GPU, READ)) < 0.01 * SIZE
    assert SIZE <= sum(bytes_moved(gpu_kernel, GPU, CHANGE)) <= 1.05 * SIZE
    assert sum(bytes_moved(gpu_kernel, GPU, "model[3].weight.data.mul_(2);")) < 0.26 * SIZE
    assert (
        gpu_kernel.value("round(model[0].weight[0, 0].item() - first, 4), model[0].weight.is_cpu")
        == "(1.0, True)"
    )
    assert sum(bytes_moved(gpu_kernel, GPU, READ)) < 0.01 * SIZE


def test_views_and_an_optimizer_cross_once(gpu_kernel):
    gpu_kernel.run(
        f"{GPU}\n{MAKE}\nweights = model.state_dict()\noptimizer = torch.optim.SGD(model.parameters(), 0.1)"
    )
    assert sum(bytes_moved(gpu_kernel, GPU, CHANGE)) <= 1.05 * SIZE
    shared = "weights['0.bias'].data_ptr() == optimizer.param_groups[0]['params'][1].data_ptr()"
    assert gpu_kernel.value(f"{GPU}\n{shared}") == "True"


def test_a_model_in_a_workspace_does_not_cross(gpu_kernel):
    header = f"{GPU} -w fit"
    gpu_kernel.run(f"{header}\n{MAKE}")
    for _ in ("before it is fetched", "after"):
        for code in (READ, CHANGE):
            assert sum(bytes_moved(gpu_kernel, header, code)) < 0.01 * SIZE
        gpu_kernel.run("print(model)")


def test_a_model_that_a_kept_worker_holds_crosses_only_when_it_changes(gpu_kernel):
    gpu_kernel.run(f"{GPU}\n{MAKE}\nlayers = (each for each in model)")
    assert sum(bytes_moved(gpu_kernel, GPU, READ)) < 0.01 * SIZE
    assert SIZE <= sum(bytes_moved(gpu_kernel, GPU, CHANGE)) <= 1.05 * SIZE


@pytest.mark.parametrize(
    "change",
    [
        "x.data[7] += 1",
        "x[[3, 4]] = x[[4, 3]]",
        "x.neg_()",
        "x[1::2] *= -1",
        "x.view(2, -1)[:] = x.view(2, -1).flip(0)",
    ],
)
def test_every_change_is_found(gpu_kernel, change):
    gpu_kernel.run(f"{GPU}\nx = torch.arange(4096.0, device=DEVICE)")
    gpu_kernel.run(f"{GPU}\n{change};")
    gpu_kernel.run(f"found = x\nx = torch.arange(4096.0)\n{change};")
    assert gpu_kernel.value("torch.equal(found, x)") == "True"


def test_a_change_that_was_discarded_does_not_reach_the_next_cell(gpu_kernel):
    gpu_kernel.run(f"{GPU}\nx = torch.zeros(4096, device=DEVICE)")
    gpu_kernel.run(f"{GPU} --no-out\nx += 1")
    assert gpu_kernel.value(f"{GPU}\nx.sum().item()") == "0.0"


def test_equal_tensors_do_not_come_to_share_memory(gpu_kernel):
    gpu_kernel.run(f"{GPU}\na, b = (torch.zeros(4096, device=DEVICE) for _ in 'ab')")
    assert gpu_kernel.value(f"{GPU}\na += 1\nb.sum().item()") == "0.0"
    assert gpu_kernel.value("a.sum().item(), b.sum().item()") == "(4096.0, 0.0)"


def test_a_changed_model_survives_its_worker(gpu_kernel):
    gpu_kernel.run(f"{GPU}\n{MAKE}")
    gpu_kernel.run(f"{GPU}\n{CHANGE}\n{READ}\nbefore = total")
    assert "WorkerLostError" in gpu_kernel.attempt(f"{GPU}\nmodel\nos._exit(1)").error
    assert gpu_kernel.value(f"{GPU}\n{READ}\ntotal == before") == "True"


def test_each_cell_goes_to_the_gpu_that_has_its_model(gpu_kernel):
    if gpu_kernel.value("nbc.resources().total['gpus']") == "1.0":
        pytest.skip("needs two GPUs")
    place = "nbc.context().gpu_ids, os.getpid()"
    places = {
        name: gpu_kernel.value(f"{GPU}\n{name} = torch.ones(9, device=DEVICE)\n{place}") for name in "ab"
    }
    assert places["a"] != places["b"]
    for name in "abba":
        assert gpu_kernel.value(f"{GPU}\n{name} += 1\n{place}") == places[name]
    assert gpu_kernel.value(f"{GPU}\nb = torch.ones(9, device=DEVICE)\n{place}") == places["b"]


LOOK = f"""
import psutil
def look(self=None):
    return {IN_USE} >= held, pid != os.getpid() and psutil.pid_exists(pid)
"""
OTHER_WORK = {
    "a cell": "%%remote --gpu-ids 0\nlook()",
    "a task": "nbc.remote(gpu_ids=0)(look).remote().result()",
    "an actor": "nbc.remote(gpu_ids=0)(type('Actor', (), {'look': look})).remote().look.remote().result()",
}


@pytest.mark.parametrize("work", OTHER_WORK)
def test_other_work_that_is_granted_the_gpu_finds_the_model_gone(gpu_kernel, work):
    gpu_kernel.run(f"%%remote --gpu-ids 0\n{MAKE}\npid, held = os.getpid(), {IN_USE}")
    gpu_kernel.run(LOOK)
    assert gpu_kernel.value(OTHER_WORK[work]) == "(False, False)"


def test_a_warm_worker_reserves_nothing_and_lets_go_of_a_deleted_model(gpu_kernel):
    reason = "[each.reason.split(' after')[0] for each in nbc.workers() if each.pid == pid]"
    gpu_kernel.run(f"{GPU}\n{MAKE}\npid = os.getpid()")
    gpu_kernel.until(lambda: gpu_kernel.value(reason) == "['keeps values on its GPU']")
    assert gpu_kernel.value("nbc.resources().free == nbc.resources().total") == "True"
    gpu_kernel.run("del model")
    gpu_kernel.until(lambda: gpu_kernel.value(reason) == "['kept warm']")


def test_a_model_on_the_notebooks_own_gpu_is_sent_once(gpu_kernel):
    gpu_kernel.run(f"{MAKE}\n{READ}\nexpected = total")
    gpu_kernel.run(f"{GPU}\n{READ}")
    before = gpu_kernel.value("traffic()")
    assert sum(bytes_moved(gpu_kernel, GPU, READ)) < 0.01 * SIZE
    assert gpu_kernel.value("traffic()") == before and gpu_kernel.value("total == expected") == "True"


def test_a_default_device_holds_for_later_cells_but_not_for_the_notebook(gpu_kernel):
    gpu_kernel.run(f"{GPU}\ntorch.set_default_device(DEVICE)")
    try:
        places = [gpu_kernel.value(f"{header}\ntorch.ones(1).is_cpu") for header in ("", "%%remote", GPU)]
        assert places == ["True", "True", "False"]
    finally:
        gpu_kernel.run("torch.set_default_device(None)")
    assert gpu_kernel.value(f"{GPU}\ntorch.ones(1).is_cpu") == "True"
