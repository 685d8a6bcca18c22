"""Trainers and scalers, which choose their device when they are made."""

import pytest

from tests.support import accelerator
from tests.support.kernel import Kernel
from tests.support.needs import need

pytestmark = pytest.mark.slow

SETUP = """
%load_ext nbcluster
import copy, nbcluster as nbc, torch
from accelerate import Accelerator
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
nbc.init(cpus=2, simulate_gpus=1, gpu_ids=[])
config = BertConfig(
    vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
)
rows = [{"input_ids": [n, n + 1], "labels": n % 2} for n in range(8)]
"""
MODEL = "model = BertForSequenceClassification(config)\nbefore = model.classifier.weight.clone()\n"
ARGUMENTS = 'arguments = TrainingArguments("out", max_steps=2, save_strategy="no", report_to=[])'
TRAINER = "trainer = Trainer(\n    model, arguments, train_dataset=rows\n)"
GPU = "%%remote --gpus 1\n"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    need(modules=["accelerate", "lightning", "torch", "transformers"])
    kernel = Kernel(tmp_path_factory.mktemp("notebook"), {"CUDA_VISIBLE_DEVICES": ""})
    try:
        kernel.run(SETUP)
        yield kernel
    finally:
        kernel.close()


def lines_to_move(cell):
    assert cell.error.startswith("SerializationError") and not cell.stdout
    lines = cell.error.partition("Move this into the cell:\n\n")[2].splitlines()
    return "\n".join(line.removeprefix("    ") for line in lines)


@pytest.mark.parametrize("flags", ["", "--gpus 1", "-w fit", "--ranks 2"])
def test_a_trainer_of_the_notebooks_is_refused_with_the_lines_to_move(kernel, flags):
    kernel.run(MODEL + ARGUMENTS)
    kernel.run(TRAINER)
    cell = kernel.attempt(f"%%remote {flags}\nprint('started')\ntrainer.train()")
    assert lines_to_move(cell) == f"{ARGUMENTS}\n{TRAINER}"


def test_the_moved_lines_train_the_users_model_even_in_a_later_cell(kernel):
    kernel.run(f"{MODEL}{ARGUMENTS}\n{TRAINER}\nold = [trainer]")
    kernel.run(GPU + lines_to_move(kernel.attempt(GPU + "trainer.train()")))
    kernel.run("%%remote\ntrainer.train();")
    assert kernel.value("torch.equal(before, model.classifier.weight)") == "False"
    assert kernel.value("%%remote\nold[0].state.global_step") == "0"
    kernel.run("del trainer, old")


def test_a_trainer_is_found_inside_other_values_and_through_functions(kernel):
    kernel.run(f"{MODEL}{ARGUMENTS}\nruns = {{'a': [Trainer(model, arguments)]}}")
    kernel.run("def go(): runs['a'][0].train()")
    assert "The Trainer in `runs` was set up" in kernel.attempt("%%remote\ngo()").error
    kernel.run("del runs")


def test_arguments_that_chose_the_cpu_are_refused_only_for_a_trainer_elsewhere(kernel):
    kernel.run(MODEL + ARGUMENTS)
    assert lines_to_move(kernel.attempt(GPU + TRAINER)) == ARGUMENTS
    assert lines_to_move(kernel.attempt("%%remote --ranks 2\n" + TRAINER)) == ARGUMENTS
    cell = kernel.run(GPU + "arguments.max_steps")
    assert cell.value == "2" and "`arguments` chose its devices where it was made" in cell.stderr
    assert "chose" not in kernel.run("%%remote\n" + TRAINER).stderr
    kernel.run("del trainer")


def test_an_accelerator_of_the_notebooks_prepares_nothing(kernel):
    kernel.run(MODEL + "accelerator = Accelerator()")
    assert (
        lines_to_move(kernel.attempt("%%remote\naccelerator.prepare(model)")) == "accelerator = Accelerator()"
    )


def test_what_a_workspace_has_made_goes_on_working_there(kernel):
    header = "%%remote -w own --gpus 1\n"
    kernel.run(f"{header}{MODEL}{ARGUMENTS}\naccelerator = Accelerator()")
    cell = kernel.run(f"{header}accelerator.prepare(torch.nn.Linear(1, 1))\n{TRAINER}")
    assert "nbcluster:" not in cell.stderr
    kernel.run("%cluster close own --discard")
    kernel.run("del trainer")


def test_a_lightning_trainer_is_refused_only_where_it_would_use_the_wrong_devices(kernel):
    made = "fitter = L.Trainer(max_steps=1, logger=False, enable_checkpointing=False)"
    kernel.run(f"""
import lightning as L
class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        return self.weight
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)
lit, batches = Lit(), torch.utils.data.DataLoader([0])
{made}
forks = L.Trainer(devices=2)
""")
    assert lines_to_move(kernel.attempt(GPU + "fitter.fit(lit, batches)")) == made
    assert "forks = " in lines_to_move(kernel.attempt("%%remote --ranks 2\nforks.fit(lit, batches)"))
    kernel.run("fitter.fit(lit, batches)")
    kernel.run(f"{GPU}{made}\nfitter.fit(lit, batches)")
    assert kernel.value("lit.weight.item()") == "-2.0"


def test_a_scaler_that_disabled_itself_is_told_of_once_where_it_would_have_worked(kernel):
    kernel.run("scaler, works = torch.amp.GradScaler(), torch.amp.GradScaler('cpu')")
    kernel.run("state = {'amp': torch.amp.GradScaler()}")
    assert kernel.run(GPU + "works;").stderr == ""
    assert "`scaler` is disabled" in kernel.run(GPU + "scaler;").stderr
    assert "The GradScaler in `state` is disabled" in kernel.run(GPU + "state;").stderr
    assert kernel.run(GPU + "scaler, state;").stderr == ""


def test_a_trainer_that_followed_its_model_to_a_device_is_still_refused(new_kernel):
    need(modules=["accelerate", "transformers"])
    kernel = new_kernel(env=accelerator.environment("standin"))
    kernel.run(f"{SETUP}{MODEL}{ARGUMENTS.replace('[])', '[], use_cpu=True)')}\n{TRAINER}")
    kernel.run(GPU + "model.to('standin');")
    cell = kernel.attempt(GPU + "print('started')\ntrainer.train()")
    assert "`trainer` was made in the notebook" in cell.error and not cell.stdout


def test_an_accelerator_that_a_cell_made_accumulates_gradients_in_the_next(kernel):
    kernel.run(
        "%%remote\nfrom accelerate.state import AcceleratorState\nAcceleratorState._reset_state(True)\n"
        "import accelerate, torch\nnet = torch.nn.Linear(1, 1, bias=False)\nnet.weight.data.zero_()\n"
        "summer = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)\n"
        "net, stepper = summer.prepare(net, torch.optim.SGD(net.parameters(), 1))"
    )
    kernel.run(
        "%%remote\nseen = []\nfor _ in range(2):\n    with summer.accumulate(net):\n"
        "        summer.backward(net(torch.ones(1)).sum()); stepper.step(); stepper.zero_grad()\n"
        "    seen.append(net.weight.item())"
    )
    assert kernel.value("seen") == "[0.0, -1.0]"
    kernel.run("del summer, stepper")
