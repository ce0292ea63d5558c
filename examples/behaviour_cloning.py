"""Behavior cloning with only TFDS and TensorFlow. Reading a converted dataset does not require rlds-builders.

python -m rlds_builders.demo demo.hdf5
rlds-builders convert demo.hdf5 out/demo
python examples/behaviour_cloning.py demo:1.0.0 out
"""

import argparse

import tensorflow as tf
import tensorflow_datasets as tfds

HIDDEN_UNITS = 64


def drop_padding_step(episode):
    """Return the steps of `episode` that have an action. A final observation is stored in a padding step."""
    is_padded = episode["ending"]["final_observation"] != "absent"
    return episode["steps"].filter(lambda step: ~(step["is_last"] & is_padded))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", help="a dataset whose observations and actions are vectors")
    parser.add_argument("data_dir")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    episodes = tfds.load(arguments.name, data_dir=arguments.data_dir, split="train", shuffle_files=True)
    pairs = episodes.flat_map(drop_padding_step).map(
        lambda step: (tf.cast(step["observation"], tf.float32), tf.cast(step["action"], tf.float32))
    )
    batches = pairs.shuffle(10_000).batch(64).prefetch(tf.data.AUTOTUNE)

    action_size = batches.element_spec[1].shape[-1]
    policy = tf.keras.Sequential([tf.keras.layers.Dense(HIDDEN_UNITS, "relu"), tf.keras.layers.Dense(action_size)])
    policy.compile(optimizer="adam", loss="mse")
    history = policy.fit(batches, epochs=arguments.epochs, shuffle=False, verbose=0)
    for epoch, loss in enumerate(history.history["loss"], 1):
        print(f"epoch {epoch}: mean squared error {loss:.4f}")


if __name__ == "__main__":
    main()
