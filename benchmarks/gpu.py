"""What a cell moves between a GPU and the host, and a fine-tuning step's time, remote against local."""

import statistics
import tempfile
import time
from contextlib import closing

from benchmarks.sampling import check
from benchmarks.scale import Finding
from tests.support import accelerator
from tests.support.kernel import Kernel

PLAIN, WORKSPACE = "%%remote --gpus 1", "%%remote -w fit --gpus 1"
WIDTHS = {"standin": 256, "cuda": 1024}
MAKE = """
torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(8))
).to(DEVICE)
size = sum(each.nbytes for each in model.parameters())
"""
READ = "total = model(torch.ones(WIDTH, device=DEVICE)).sum().item()"
CHANGE = "for each in model.parameters(): each.data.add_(1e-3)\ndel each"
START = "optimizer = torch.optim.AdamW(model.parameters(), 1e-4)"
STEP = """
loss = model(torch.ones(64, WIDTH, device=DEVICE)).square().mean()
loss.backward()
optimizer.step()
optimizer.zero_grad()
loss = loss.item()
"""
TRAFFIC = [
    ("Reading a stored model", PLAIN, READ, 0.01),
    ("Changing all of a stored model", PLAIN, CHANGE, 1.05),
    ("Reading a model in a workspace", WORKSPACE, READ, 0.01),
    ("Changing all of a model in a workspace", WORKSPACE, CHANGE, 0.01),
]


def _step(kernel, header):
    """Its median seconds, and the last loss."""
    kernel.run(f"{header}{MAKE}{START}", timeout=600)
    samples = []
    for _ in range(7):
        began = time.perf_counter()
        kernel.run(header + STEP, timeout=600)
        samples.append(time.perf_counter() - began)
    return statistics.median(samples[2:]), kernel.value("f'{loss:.3g}'")


def measure(device):
    environment = accelerator.environment(device)
    with tempfile.TemporaryDirectory() as folder, closing(Kernel(folder, environment)) as kernel:
        kernel.run(f"%load_ext nbcluster\nimport nbcluster as nbc\n{accelerator.init(device, gpus=1)}")
        kernel.run(f"{accelerator.prelude(device)}\nWIDTH = {WIDTHS[device]}", timeout=600)
        times = {}
        for place, header in {"a plain cell": PLAIN, "a workspace": WORKSPACE}.items():
            kernel.run(header + MAKE, timeout=600)
            size = int(kernel.value("size"))
            for title, _, code, most in (each for each in TRAFFIC if each[1] == header):
                moved = sum(accelerator.bytes_moved(kernel, header, code)) / size
                result = f"{moved:.1%} of its {size / 1e6:.0f} MB"
                yield Finding(title, result, f"at most {most:.0%}", moved <= most)
            times[place] = _step(kernel, header)
            kernel.run("del model, optimizer")
        kernel.run("%cluster stop --discard")
        local, expected = _step(kernel, "")
        for place, (seconds, loss) in times.items():
            check(loss, expected)
            yield Finding(
                f"A step of AdamW in {place}", f"{seconds:.3f} s against {local:.3f} s locally", "", None
            )
