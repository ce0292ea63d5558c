"""Train with Keras `fit` on `tfds.load` under `tf.distribute`, as one of several actors.

python -m rlds_builders.demo demo.hdf5
rlds-builders convert demo.hdf5 out/demo
python examples/tensorflow_training.py demo:1.0.0 out --actor 0 --actors 3 --share disjoint
"""

import argparse
from functools import partial

import tensorflow as tf
import tensorflow_datasets as tfds

import rlds_builders as rb

BATCH_SIZE = 64


def load_episodes(arguments, context=None):
    """Load this actor's disjoint partition, or all episodes with its own seed. `context` shards them among workers."""
    is_disjoint = arguments.share == "disjoint"
    return tfds.load(
        arguments.name,
        data_dir=arguments.data_dir,
        split=tfds.even_splits("train", arguments.actors)[arguments.actor] if is_disjoint else "train",
        shuffle_files=True,
        read_config=tfds.ReadConfig(shuffle_seed=arguments.actor, input_context=context),
        decoders=rb.decoders(["observation", "action", "is_last"]),
    )


def extract_training_pairs(episode):
    """Return the (observation, action) pairs of `episode` except the last, whose action may be padding."""
    steps = episode["steps"].filter(lambda step: ~step["is_last"])
    return steps.map(lambda step: (tf.cast(step["observation"], tf.float32), tf.cast(step["action"], tf.float32)))


def build_batches(arguments, context):
    shuffled_pairs = (
        load_episodes(arguments, context).repeat().interleave(extract_training_pairs, cycle_length=16).shuffle(1000)
    )
    return shuffled_pairs.batch(context.get_per_replica_batch_size(BATCH_SIZE), drop_remainder=True).prefetch(
        tf.data.AUTOTUNE
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", help="a dataset whose observations and actions are vectors")
    parser.add_argument("data_dir")
    parser.add_argument("--actor", type=int, default=0)
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--share", choices=["disjoint", "everything"], default="disjoint")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()

    episodes = load_episodes(arguments)
    print(f"actor {arguments.actor} reads {len(episodes)} episodes")
    action_size = episodes.element_spec["steps"].element_spec["action"].shape[-1]
    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        policy = tf.keras.Sequential([tf.keras.layers.Dense(64, "relu"), tf.keras.layers.Dense(action_size)])
        policy.compile(optimizer="adam", loss="mse")
    distributed_batches = strategy.distribute_datasets_from_function(partial(build_batches, arguments))
    history = policy.fit(distributed_batches, epochs=arguments.epochs, steps_per_epoch=20, shuffle=False, verbose=0)
    for epoch, loss in enumerate(history.history["loss"], 1):
        print(f"epoch {epoch}: mean squared error {loss:.4f}")


if __name__ == "__main__":
    main()
