"""A GPU that fails for good, or runs out of memory."""

import pytest

GPU = "%%remote --gpus 1"
ASSERT = "device-side assert"


@pytest.mark.parametrize("ending", ["", "x.sum().item()"], ids=["unnoticed", "raised"])
def test_a_device_side_assert_loses_only_the_cells_own_work_on_the_gpu(gpu_kernel, ending):
    gpu_kernel.run("log, moved, loss = [], nn.Linear(2, 2), 'old'")
    gpu_kernel.run(f"{GPU}\nx = torch.ones(9000, device=DEVICE)\nlarge = bytearray(70_000_000)")
    cell = gpu_kernel.attempt(
        f"{GPU}\npid = os.getpid()\nlog.append(1)\nlarge[0] = 7\nhost = x.cpu() * 3\n"
        f"x += 1\nloss = x.sum()\nnew = x * 2\nmoved.to(DEVICE)\nbreak_gpu()\n{ending}"
    )
    assert ASSERT in cell.error and "nbcluster" not in cell.error
    assert "Whatever this cell did to `loss`, `moved`, `new` and `x` is lost" in cell.stderr
    kept = "log, large[0], host[0].item(), loss, 'new' in dir(), moved.weight.is_cpu"
    assert gpu_kernel.value(kept) == "([1], 7, 3.0, 'old', False, True)"
    assert (
        gpu_kernel.value(f"{GPU}\nx.sum().item(), x.is_cpu, os.getpid() == pid") == "(9000.0, False, False)"
    )


def test_a_workspace_starts_anew_and_keeps_what_it_had_on_the_host(gpu_kernel):
    header = f"{GPU} -w fit"
    gpu_kernel.run(f"{GPU}\nstored = torch.ones(9, device=DEVICE)")
    gpu_kernel.run(f"{header}\nx = stored * 2\nlarge, pid = bytearray(70_000_000), os.getpid()")
    cell = gpu_kernel.attempt(f"{header}\nlarge[0] = step = 7\nbreak_gpu()\nx.sum().item()")
    assert ASSERT in cell.error and "the workspace starts anew" in cell.stderr
    cell = gpu_kernel.run(f"{header}\nlarge[0], step, stored.sum().item(), os.getpid() == pid")
    assert cell.value == "(7, 7, 9.0, False)" and "Starting workspace 'fit' again" in cell.stderr
    for use in ("x", f"{header}\nx"):
        assert "`x` lived only in workspace 'fit'" in gpu_kernel.attempt(use).error
        assert "GPU has failed" in gpu_kernel.attempt(use).error


def test_a_kept_worker_ends_and_its_model_is_as_the_last_cell_left_it(gpu_kernel):
    gpu_kernel.run(f"{GPU}\nx = torch.ones(9, device=DEVICE)\nsteps = (y.add_(1) for y in [x] * 9)")
    gpu_kernel.run(f"{GPU}\nnext(steps);")
    assert ASSERT in gpu_kernel.attempt(f"{GPU}\nnext(steps)\nbreak_gpu()").error
    assert gpu_kernel.value(f"{GPU}\nx.sum().item()") == "18.0"
    assert "its GPU had failed" in gpu_kernel.attempt(f"{GPU}\nnext(steps)").error


def test_the_tasks_after_one_that_broke_its_gpu_get_a_new_process(gpu_kernel):
    gpu_kernel.run(
        "@nbc.remote(gpu_ids=0, retries=0)\n"
        "def work(n):\n"
        "    x = torch.ones(2, device=DEVICE) * n\n"
        "    if n == 1: break_gpu()\n"
        "    return x\n"
        "refs = [work.remote(n) for n in range(4)]"
    )
    error = gpu_kernel.attempt("refs[1].result()").error
    assert ASSERT in error and "pickled" not in error
    assert gpu_kernel.value("[refs[n].result()[0].item() for n in (0, 2, 3)]") == "[0.0, 2.0, 3.0]"


def test_running_out_of_memory_says_what_is_on_the_gpu(gpu_kernel):
    gpu_kernel.run("%%remote -w other --gpus 0.5 --gpu-ids 0\npass")
    header = "%%remote --gpus 0.5 --gpu-ids 0"
    gpu_kernel.run(f"{header}\nmodel = nn.Linear(1000, 1000, bias=False).to(DEVICE)")
    cell = gpu_kernel.attempt(
        f"{header}\nmodel\nbatch = torch.ones(2_000_000, device=DEVICE)\nlimit_memory(200_000_000)\n"
        "try: torch.ones(10**8, device=DEVICE)\nfinally: limit_memory(2**60)"
    )
    assert cell.error.startswith("OutOfMemoryError")
    assert "are on it: `batch` (8 MB) and `model` (4 MB). It is also used by workspace 'other'" in cell.stderr
    assert gpu_kernel.value("batch.sum().item()") == "2000000.0"


def test_results_leave_a_gpu_that_is_full(gpu_kernel):
    gpu_kernel.run(f"{GPU}\nx = torch.ones(4_000_000, device=DEVICE)")
    gpu_kernel.run(f"{GPU}\nx += 1\nlimit_memory(x.nbytes + 4_000_000)")
    try:
        assert gpu_kernel.value(f"{GPU}\nx[-1].item()") == "2.0"
    finally:
        gpu_kernel.run("%cluster stop --discard")


def test_variables_that_share_objects_with_a_lost_change_go_on_sharing_them(gpu_kernel):
    gpu_kernel.run(f"{GPU}\nlog = [1]\nstate = {{'x': torch.ones(2, device=DEVICE), 'log': log}}")
    assert "`log` and `state`" in gpu_kernel.attempt(f"{GPU}\nlog.append(2)\nbreak_gpu()").stderr
    assert gpu_kernel.value("log, state['log'] is log") == "([1], True)"


def test_the_debugger_finds_tensors_still_on_their_gpu(gpu_kernel):
    gpu_kernel.attempt(
        f"{GPU}\ndef step():\n    x = torch.ones(9, device=DEVICE)\n    raise ValueError\nstep()"
    )
    cell = gpu_kernel.start("%debug")
    gpu_kernel.answer("p x.is_cpu, x.sum().item()", "q")
    assert "(False, 9.0)" in gpu_kernel.finish(cell).stdout
