"""Real training frameworks receive each sample once per epoch, in a new order each epoch."""

import json
import subprocess
import sys

import numpy as np
import pytest
from typing_extensions import override

import rlds_builders as rb
from rlds_builders.episodes.schema import TEXT, Field
from tests.loading.datasets import collect_step_ids, list_all_step_ids, make_step_id_dataset
from tests.support.cli_runner import build_subprocess_env
from tests.support.datasets import make_counter_source, make_random_source

ACTION_COUNTS = [7, 12, 5]


def assert_two_epochs(step_ids):
    first_epoch, second_epoch = np.reshape(step_ids, (2, -1)).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list_all_step_ids(ACTION_COUNTS)
    assert first_epoch != second_epoch


def test_keras_fit_receives_each_sample_once_per_epoch():
    import keras
    import tensorflow as tf

    step_ids = []

    def compute_loss(target, prediction):
        tf.numpy_function(lambda values: step_ids.extend(values.ravel().tolist()), [target], [])
        return tf.abs(target - prediction)

    batches = make_step_id_dataset(ACTION_COUNTS).steps(5, seed=0, dtype="float32").to_tf()
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1e-7), compute_loss, jit_compile=False)
    input_target_pairs = batches.map(lambda batch: (batch["observation"][:, None], batch["action"][:, None]))
    model.fit(input_target_pairs, epochs=2, shuffle=False, verbose=0)
    assert_two_epochs(step_ids)
    assert model.get_weights()[0] > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("by_index", [False, True])
def test_lightning_receives_each_sample_once_per_epoch(by_index, tmp_path):
    torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning")
    step_ids = []

    class LinearPolicy(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.zeros(()))

        @override
        def training_step(self, batch):
            step_ids.extend(batch["action"].tolist())
            return (self.gain * batch["observation"] - batch["action"]).abs().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-5)

    loader, policy = make_step_id_dataset(ACTION_COUNTS).steps(5, seed=0), LinearPolicy()
    if by_index:
        batches = torch.utils.data.DataLoader(loader.samples(), 5, True, generator=torch.Generator().manual_seed(0))
    else:
        batches = torch.utils.data.DataLoader(loader.to_torch(), None)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True, default_root_dir=tmp_path)
    trainer.fit(policy, batches)
    assert_two_epochs(step_ids)
    assert policy.gain > 0


ACCELERATE_SCRIPT = """
import json, sys
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
import rlds_builders as rb

path, rendezvous, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
loader = rb.open(path).steps(3, seed=0, actor=(rank, 2), fields=["observation", "action", "episode_id"])
model = torch.nn.Linear(1, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1e-5))

def train_epochs(batches):
    for batch in (batch for epoch in range(2) for batch in batches):
        assert list(batch["episode_id"]) == [f"episode-{step_id // 1000}" for step_id in batch["action"]]
        optimizer.zero_grad()
        accelerator.backward((model(batch["observation"][:, None])[:, 0] - batch["action"]).abs().mean())
        optimizer.step()
        yield from batch["action"].tolist()

prepared_batches = accelerator.prepare(DataLoader(loader.samples(), 3, shuffle=True))
result = {"prepared": list(train_epochs(prepared_batches))}
result["unprepared"] = list(train_epochs(DataLoader(loader.to_torch(), None)))
result["errors"] = []
for unsupported_loader in (rb.open(path).steps(seed=0, actor=(rank, 2)), rb.open(path).steps(fields="episode_id")):
    try:
        list(accelerator.prepare(DataLoader(unsupported_loader.to_torch(), None)))
    except rb.UsageError as error:
        result["errors"].append(str(error))
print(json.dumps(result | {"weight": model.module.weight.item()}))
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's name for the loopback interface")
def test_accelerate_supports_two_processes_with_actors_and_text(tmp_path):
    pytest.importorskip("accelerate")
    path = rb.convert(make_step_id_dataset(ACTION_COUNTS), tmp_path / "data").path
    shared_variables = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", ACCELERATE_SCRIPT, path, tmp_path / "rendezvous", rank],
            stdout=subprocess.PIPE,
            env=build_subprocess_env(RANK=rank, LOCAL_RANK=rank, **shared_variables),
        )
        for rank in "01"
    ]
    try:
        first_result, second_result = (
            json.loads(process.communicate(timeout=120)[0].splitlines()[-1]) for process in processes
        )
    finally:
        for process in processes:
            process.kill()
    for mode in ("prepared", "unprepared"):
        assert_two_epochs(
            np.hstack([np.reshape(process_output[mode], (2, -1)) for process_output in (first_result, second_result)])
        )
    assert first_result["weight"] == second_result["weight"]
    assert ["loader.samples()" in message for message in first_result["errors"] + second_result["errors"]] == [True] * 4


@pytest.mark.parametrize("memory", [1, "1GB"])
def test_grain_receives_each_sample_once_per_epoch(memory):
    grain = pytest.importorskip("grain")
    samples = (
        make_step_id_dataset(ACTION_COUNTS)
        .steps(memory=memory, fields=["observation", "action", "episode_id"])
        .samples()
    )
    batches = list(grain.MapDataset.source(samples).shuffle(seed=0).repeat(2).batch(4).to_iter_dataset())
    gain = 0.0
    for batch in batches:
        gain -= 1e-7 * np.mean((gain * batch["observation"] - batch["action"]) * batch["observation"])
    assert_two_epochs(collect_step_ids(batches))
    assert 0.5 < gain <= 1


def test_pytorch_collates_samples_with_text_and_variable_shapes():
    torch = pytest.importorskip("torch")
    loader = rb.Dataset(make_random_source({"note": Field(TEXT), "points": Field("float32", (None, 2))})).windows(2)
    (batch,), expected = torch.utils.data.DataLoader(loader.samples(), 256), loader.to_arrays()
    assert [list(notes) for notes in batch["note"]] == expected["note"].T.tolist()
    np.testing.assert_array_equal(batch["points"], expected["points"])


@pytest.mark.parametrize("framework", ["numpy", "tensorflow", "torch"])
def test_transitions_support_documented_formulas_on_float64_rewards(framework):
    framework_module = pytest.importorskip(framework)
    adapter = {"numpy": iter, "tensorflow": lambda loader: loader.to_tf(), "torch": lambda loader: loader.to_torch()}[
        framework
    ]
    dataset = rb.Dataset(make_counter_source())
    (float64_batch,) = dataset.transitions(shuffle=False)

    (batch,) = adapter(dataset.transitions(shuffle=False, dtype="float32"))
    target = batch["reward"] + batch["discount"] * framework_module.ones(9, dtype=framework_module.float32)
    assert target.dtype == framework_module.float32
    np.testing.assert_allclose(target, float64_batch["reward"] + float64_batch["discount"], 1e-6)
    np.testing.assert_array_equal(1.0 - batch["terminal"], ~float64_batch["terminal"])

    (batch,) = adapter(dataset.transitions(shuffle=False))
    target = batch["reward"] + batch["discount"] * batch["next_observation"][:, 0]
    np.testing.assert_array_equal(
        target, float64_batch["reward"] + float64_batch["discount"] * float64_batch["next_observation"][:, 0]
    )
