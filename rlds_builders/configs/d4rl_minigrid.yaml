name: rb_d4rl_minigrid
description: Navigation in the four-rooms grid world.
homepage: https://github.com/Farama-Foundation/D4RL
license: CC-BY-4.0
citation: >-
  @misc{fu2020d4rl, title={D4RL: Datasets for Deep Data-Driven Reinforcement Learning},
  author={Justin Fu and Aviral Kumar and Ofir Nachum and George Tucker and Sergey Levine},
  year={2020}, eprint={2004.07219}, archivePrefix={arXiv}}
format: d4rl
base_url: http://rail.eecs.berkeley.edu/datasets/offline_rl
options: {boundaries: flags}

reference_scores:
  minigrid-fourrooms: {min: 0.01442, max: 2.89685}

variants:
  minigrid-fourrooms-random-v0: {environment: minigrid-fourrooms, file: minigrid/minigrid4rooms_random.hdf5}
  minigrid-fourrooms-v0: {environment: minigrid-fourrooms, file: minigrid/minigrid4rooms.hdf5}
