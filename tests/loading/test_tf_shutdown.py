"""A script with live `to_tf()` iterators exits without hanging, in every exit mode."""

import signal
import subprocess
import sys

import pytest

from tests.support.cli_runner import build_subprocess_env

SCRIPT = """
import signal, sys
import keras, rlds_builders as rb, tensorflow as tf
from rlds_builders.episodes.schema import Field
from tests.loading.datasets import make_step_id_dataset
from tests.support.datasets import make_random_source

exit_mode = sys.argv[1]
signal.signal(signal.SIGINT, signal.default_int_handler)
make_steps = lambda: make_step_id_dataset([99] * 9).steps(64, epochs=None).to_tf()
camera = {"observation": Field("uint8", (64, 64, 3), image=True, codec="png"), "action": Field("int64")}
images = rb.Dataset(make_random_source(camera)).steps(8, epochs=None, image_size=(256, 256)).to_tf()
pipelines = [
    make_steps(),
    make_steps().map(lambda batch: batch, tf.data.AUTOTUNE).prefetch(10**5),
    make_step_id_dataset([9]).steps(2).to_tf().repeat().prefetch(10**5),
    images.map(lambda batch: batch["action"]).prefetch(10**5),
]
iterators = [iter(pipeline) for pipeline in pipelines]
for iterator in iterators:
    next(iterator)


def exit_script(batch=None, logs=None):
    print("exiting", flush=True)
    if "raise" in exit_mode:
        raise ValueError
    if "interrupt" in exit_mode:
        signal.raise_signal(signal.SIGINT)
    sys.exit()


if "keras" in exit_mode:
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    pairs = make_steps().map(lambda batch: (batch["observation"][:, None], batch["reward"])).prefetch(10**5)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=exit_script)
    model.fit(pairs, steps_per_epoch=99, verbose=0, callbacks=[callback])
exit_script()
"""
RETURN_CODES = {"end": 0, "raise": 1, "keras interrupt": -signal.SIGINT}


@pytest.mark.slow
@pytest.mark.parametrize("exit_mode", RETURN_CODES)
def test_to_tf_iterators_do_not_block_exit(exit_mode):
    command = [sys.executable, "-c", SCRIPT, exit_mode]
    completed_process = subprocess.run(command, capture_output=True, text=True, env=build_subprocess_env(), timeout=180)
    assert (completed_process.stdout, completed_process.returncode) == ("exiting\n", RETURN_CODES[exit_mode]), (
        completed_process.stderr
    )
    assert "op_kernel" not in completed_process.stderr  # TensorFlow logs failed pipeline ops with this prefix.
