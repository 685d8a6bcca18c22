"""Training under `--ranks`, with the real libraries. Each cell starts new processes, so each shows much."""

import pytest

from tests.support import accelerator
from tests.support.kernel import Kernel
from tests.support.needs import need

pytestmark = pytest.mark.slow

SETUP = """
import os, torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
y = X.sum(dim=1, keepdim=True)
def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
def step(model, optimizer, rows=slice(None)):
    device = next(model.parameters()).device
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(X[rows].to(device)), y[rows].to(device))
    loss.backward()
    optimizer.step()
    return loss.item()
def own_rows():
    return slice(dist.get_rank(), None, 2)
def is_trained(model, steps, tolerance=1e-5):
    reference = make()
    optimizer = sgd(reference)
    for _ in range(steps):
        step(reference, optimizer)
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    return all(torch.allclose(a, b, atol=tolerance) for a, b in pairs)
"""
THROUGH_THE_HOST = """
def average(_, bucket):
    gradients, future = bucket.buffer().cpu() / 2, torch.futures.Future()
    dist.all_reduce(gradients)
    future.set_result(bucket.buffer().copy_(gradients))
    return future
def parallel(model):
    wrapper = DistributedDataParallel(model, init_sync=False)
    wrapper.register_comm_hook(None, average)
    return wrapper
"""
"""gloo cannot send the stand-in device's tensors."""
RANKS = "%%remote --ranks 2\ndist.init_process_group('gloo')\n"


def start(tmp_path_factory, env, init):
    need(modules=["torch"])
    kernel = Kernel(tmp_path_factory.mktemp("notebook"), env)
    try:
        kernel.run(f"%load_ext nbcluster\nimport nbcluster as nbc\n{init}\n{SETUP}")
        yield kernel
    finally:
        kernel.close()


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    yield from start(tmp_path_factory, {}, "nbc.init(cpus=2)")


@pytest.fixture(scope="module")
def with_devices(tmp_path_factory):
    yield from start(tmp_path_factory, accelerator.environment("standin"), accelerator.init("standin"))


def test_a_stored_model_loads_on_each_ranks_own_device_and_stays_one_model(with_devices):
    kernel = with_devices
    kernel.run(THROUGH_THE_HOST + "fresh = make()")
    kernel.run("%%remote --gpus 1\nmodel = make().to('standin')\noptimizer = sgd(model)")
    header = "%%remote --ranks 2 --gpus 1\ndist.init_process_group('gloo')\n"
    kernel.run(
        f"{header}device = model[0].weight.device\n"
        "step(parallel(model), optimizer, own_rows())\n"
        "its_own = sgd(fresh.to(device))\n"
        "step(parallel(fresh), its_own, own_rows());"
    )
    assert kernel.value("[str(each) for each in device.values()]") == "['standin:0', 'standin:1']"
    assert kernel.value("is_trained(fresh, 1)") == "True"
    cell = kernel.run(
        f"{header}step(parallel(model), optimizer, own_rows())\n"
        "step(parallel(fresh), its_own, own_rows())\n"
        "places = [each[0].weight.device.index for each in (model, fresh)]"
    )
    assert "nbcluster:" not in cell.stderr
    assert kernel.value("list(places.values())") == "[[0, 0], [1, 1]]"
    assert kernel.value("is_trained(model, 2), is_trained(fresh, 2)") == "(True, True)"
    assert kernel.value("type(optimizer).__name__, list(its_own.keys())") == "('SGD', [0, 1])"


def test_wrapped_models_come_back_as_one_and_their_optimizers_go_on_with_them(kernel):
    kernel.run("model = original = make()\nnormed = nn.BatchNorm1d(4)")
    cell = kernel.run(
        RANKS
        + """
model, made = DistributedDataParallel(model), DistributedDataParallel(make())
optimizer, its_own = sgd(model), sgd(made)
loss = step(model, optimizer, own_rows()), step(made, its_own, own_rows())
DistributedDataParallel(normed)(X[own_rows()])
apart = DistributedDataParallel(make())
step(apart.module, sgd(apart), own_rows()) if dist.get_rank() else None
held = DistributedDataParallel(make())
learner = {"model": held.module, "rank": dist.get_rank()}
"""
    )
    assert "the module inside it as `model`, `made`, `apart` and `held`" in cell.stderr
    assert "`held` is a Gathered, as it shares objects with `learner`" in cell.stderr
    assert "different ways" not in cell.stderr
    assert (
        kernel.value("model is original, is_trained(model, 1), is_trained(made, 1)") == "(True, True, True)"
    )
    assert kernel.value("torch.allclose(normed.running_mean, X[::2].mean(0) / 10)") == "True"
    assert kernel.value("is_trained(apart[0], 0), is_trained(apart[1], 0)") == "(True, False)"
    assert kernel.value("learner[1]['model'] is held[1], loss[0] != loss[1]") == "(True, True)"
    cell = kernel.run(
        RANKS + "step(DistributedDataParallel(model), optimizer, own_rows())\n"
        "step(DistributedDataParallel(made), its_own, own_rows());"
    )
    assert (cell.stderr, kernel.value("is_trained(model, 2), is_trained(made, 2)")) == ("", "(True, True)")


def test_lightning_joins_the_ranks_by_name_and_by_default(kernel):
    need(modules=["lightning"])
    kernel.run("""
import lightning as L
class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make()
    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return sgd(self)
model, large, woven, environment = Lit(), Lit(), make(), dict(os.environ)
large.ballast = torch.zeros(17_000_000)
""")
    kernel.run(
        """%%remote --ranks 2
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, y), batch_size=8)
options = dict(devices=2, max_epochs=2, logger=False, enable_checkpointing=False)
L.Trainer(strategy="ddp", **options).fit(model, loader)
large.ballast += 1
trainer = L.Trainer(**options)
trainer.fit(large, loader)
seen = trainer.global_rank, trainer.world_size, trainer.global_step
fabric = L.Fabric(devices=2)
fabric.launch()
woven, optimizer = fabric.setup(woven, sgd(woven))
step(woven, optimizer, own_rows());
""",
        timeout=170,
    )
    assert kernel.value("list(seen.values())") == "[(0, 2, 2), (1, 2, 2)]"
    assert (
        kernel.value("is_trained(model, 2), is_trained(large, 2), is_trained(woven, 1)")
        == "(True, True, True)"
    )
    assert (
        kernel.value("{'RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'TORCHELASTIC_RUN_ID'} & {*os.environ}") == "set()"
    )


def test_accelerate_and_the_hugging_face_trainer_join_the_ranks(kernel):
    need(modules=["accelerate", "transformers"])
    kernel.run("""
import copy
from accelerate import Accelerator
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
config = BertConfig(
    vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8,
    hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0,
)
model, bert = make(), BertForSequenceClassification(config)
rows = [{"input_ids": [n, n + 1], "labels": n % 2} for n in range(8)]
def arguments(size):
    return TrainingArguments(
        "out", per_device_train_batch_size=size, max_steps=2, optim="sgd", learning_rate=0.5, use_cpu=True,
        save_strategy="no", report_to=[], average_tokens_across_devices=False,
    )
Trainer(bert, arguments(8), train_dataset=rows).train()
reference = copy.deepcopy(bert)
Trainer(reference, arguments(8), train_dataset=rows).train()
""")
    kernel.run(
        """%%remote --ranks 2
trainer = Trainer(bert, arguments(4), train_dataset=rows)
trainer.train()
size = trainer.args.world_size
trainer.accelerator.state._reset_state(reset_partial_state=True)
accelerator = Accelerator(cpu=True, mixed_precision="bf16")
model, optimizer = accelerator.prepare(model, sgd(model))
step(model, optimizer, own_rows());
""",
        timeout=170,
    )
    assert (
        kernel.value("list(size.values()), is_trained(model, 1, 0.01), is_trained(model, 0, 0.01)")
        == "([2, 2], True, False)"
    )
    pairs = "zip(bert.parameters(), reference.parameters())"
    assert kernel.value(f"all(torch.allclose(a, b, atol=1e-5) for a, b in {pairs})") == "True"
    assert kernel.value("model(X).dtype, 'forward' in vars(model)") == "(torch.float32, False)"
    assert kernel.value("type(optimizer[0]).__name__") == "'SGD'"
