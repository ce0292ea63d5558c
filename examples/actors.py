"""Read one dataset from several actor processes, either in disjoint partitions or in independent orders.

python -m rlds_builders.demo demo.hdf5
python examples/actors.py demo.hdf5 --actors 3
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import rlds_builders as rb


def count_steps(loader):
    return sum(len(batch["is_first"]) for batch in loader)


def read_partition(path, actor_count, actor_index):
    """Read the partition of `actor_index`. All actors use one seed, so together they read each step once per epoch."""
    return count_steps(rb.open(path).steps(seed=0, actor=(actor_index, actor_count)))


def read_all_steps(path, actor_index):
    """Read every step, with `actor_index` as the seed. If an actor fails, the others still read all steps."""
    return count_steps(rb.open(path).steps(seed=actor_index))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", help="a dataset in any format")
    parser.add_argument("--actors", type=int, default=3)
    arguments = parser.parse_args()

    indices = range(arguments.actors)
    with ProcessPoolExecutor(arguments.actors) as executor:
        print("Disjoint shares:", *executor.map(partial(read_partition, arguments.path, arguments.actors), indices))
        print("Independent orders:", *executor.map(partial(read_all_steps, arguments.path), indices))


if __name__ == "__main__":
    main()
