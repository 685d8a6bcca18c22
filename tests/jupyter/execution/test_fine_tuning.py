"""The main job, on real input: a pretrained transformer, loaded locally and fine-tuned in remote cells."""

import pytest

from tests.support.fine_tuning import EDIT, EVALUATE, LOAD, START, TRAIN
from tests.support.kernel import Kernel
from tests.support.needs import need

pytestmark = pytest.mark.slow
USE = "with torch.no_grad(): logits = model.eval()(**batch).logits.tolist()\nlosses, accuracy, logits"


@pytest.fixture(scope="module")
def _one_thread(tmp_path_factory):
    # The order of a sum, and so its last digits, depends on the number of threads.
    kernel = Kernel(tmp_path_factory.mktemp("notebook"), {"OMP_NUM_THREADS": "1"})
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(_one_thread):
    _one_thread.run(
        "%load_ext nbcluster\nimport nbcluster as nbc\nnbc.init(cpus=1, simulate_gpus=1, gpu_ids=[])"
    )
    yield _one_thread
    _one_thread.clean_up()


def fine_tune(kernel, header):
    kernel.run(LOAD, timeout=170)
    cells = [kernel.run(code) for code in (header + START, header + TRAIN, EDIT, header + TRAIN)]
    cells += [kernel.run(header + EVALUATE), kernel.run(header + TRAIN), kernel.run(header + EVALUATE)]
    assert [cell.stderr for cell in cells] == [""] * len(cells)
    assert kernel.value("optimizer.param_groups[0]['params'][0] is next(model.parameters())") == "True"
    return kernel.value(USE)


@pytest.mark.timeout(600)
def test_fine_tuning_in_remote_cells_gives_the_local_losses_and_the_local_model(kernel):
    need(modules=["torch", "transformers"])
    expected = fine_tune(kernel, "")
    assert kernel.value("len(losses), losses[-1] < losses[0]") == "(9, True)"
    assert fine_tune(kernel, "%%remote --gpus 1\n") == expected
    assert fine_tune(kernel, "%%remote -w fit --gpus 1\n") == expected


MAKE_TRAINER = """
from transformers import Trainer, TrainingArguments
rows = [{key: batch[key][n] for key in batch} | {"labels": labels[n]} for n in range(len(texts))]
arguments = TrainingArguments("out", max_steps=2, save_strategy="no", report_to=[])
trainer = Trainer(model, arguments, train_dataset=rows)
loss = trainer.train().training_loss
"""


def with_a_trainer(kernel, header):
    kernel.run(LOAD, timeout=170)
    kernel.run(header + MAKE_TRAINER, timeout=170)
    kernel.run("model.bert.embeddings.requires_grad_(False);")
    kernel.run(header + "trainer.train()\nevaluated = trainer.evaluate(rows)['eval_loss']", timeout=170)
    kernel.run("nbc.remote(gpus=1)(int).remote().result()")
    return kernel.value(
        "with torch.no_grad(): logits = model(**batch).logits.tolist()\nloss, evaluated, logits"
    )


@pytest.mark.timeout(600)
def test_a_trainer_lives_on_between_plain_cells_and_its_model_outlives_it(kernel):
    need(modules=["accelerate", "torch", "transformers"])
    expected = with_a_trainer(kernel, "")
    kernel.run("del trainer")
    assert with_a_trainer(kernel, "%%remote --gpus 1\n") == expected
    assert "its GPU was needed" in kernel.attempt("%%remote\ntrainer").error
