"""Load shuffled steps for one of several actors, with a standard `interleave` pipeline and with a loader.

python -m rlds_builders.demo demo.hdf5
rlds-builders convert demo.hdf5 out/demo
python examples/interleave.py out/demo/1.0.0
"""

import argparse
import time

import tensorflow as tf
import tensorflow_datasets as tfds

import rlds_builders as rb

ACTOR_COUNT = 2


def load_with_tfds(path, actor_index):
    """Return batches for `actor_index`. Actors get equal episode counts, and the samples include padding steps."""
    split = tfds.even_splits("train", ACTOR_COUNT)[actor_index]
    episodes = tfds.builder_from_directory(path).as_dataset(split=split, shuffle_files=True)
    steps = episodes.shuffle(100).interleave(lambda episode: episode["steps"], cycle_length=100)
    return steps.shuffle(10_000).batch(256).prefetch(tf.data.AUTOTUNE)


def load_with_loader(path, actor_index):
    """Return batches for `actor_index`. Actors get equal step counts, and padding steps are excluded."""
    return rb.open(path).steps(256, seed=0, actor=(actor_index, ACTOR_COUNT)).to_tf()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", help="the version directory of an RLDS dataset")
    path = parser.parse_args().path

    for load_batches in (load_with_tfds, load_with_loader):
        start_time = time.perf_counter()
        step_counts = [
            sum(len(batch["is_first"]) for batch in load_batches(path, actor_index))
            for actor_index in range(ACTOR_COUNT)
        ]
        print(f"{load_batches.__name__}: {step_counts} steps in {time.perf_counter() - start_time:.2f} s")


if __name__ == "__main__":
    main()
