name: rb_d4rl_bullet
description: The locomotion and maze tasks in PyBullet.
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
  bullet-ant: {min: 373.705955, max: 2650.495}
  bullet-halfcheetah: {min: -1275.766996, max: 2381.6725}
  bullet-hopper: {min: 20.058972, max: 1441.8059623430963}
  bullet-maze2d-large: {min: 1.82, max: 285.92}
  bullet-maze2d-medium: {min: 14.87, max: 238.05}
  bullet-maze2d-open: {min: 8.75, max: 64.15}
  bullet-maze2d-umaze: {min: 32.46, max: 153.99}
  bullet-walker2d: {min: 16.523877, max: 1623.6476303317536}

# The maze files set neither `terminals` nor `timeouts`, so `horizon` ends their episodes.
variants:
  bullet-ant-expert-v0: {environment: bullet-ant, file: bullet/bullet-ant_expert.hdf5}
  bullet-ant-medium-expert-v0: {environment: bullet-ant, file: bullet/bullet-ant_medium_expert.hdf5}
  bullet-ant-medium-replay-v0: {environment: bullet-ant, file: bullet/bullet-ant_medium_replay.hdf5}
  bullet-ant-medium-v0: {environment: bullet-ant, file: bullet/bullet-ant_medium.hdf5}
  bullet-ant-random-v0: {environment: bullet-ant, file: bullet/bullet-ant_random.hdf5}
  bullet-halfcheetah-expert-v0: {environment: bullet-halfcheetah, file: bullet/bullet-halfcheetah_expert.hdf5}
  bullet-halfcheetah-medium-expert-v0:
    environment: bullet-halfcheetah
    file: bullet/bullet-halfcheetah_medium_expert.hdf5
  bullet-halfcheetah-medium-replay-v0:
    environment: bullet-halfcheetah
    file: bullet/bullet-halfcheetah_medium_replay.hdf5
  bullet-halfcheetah-medium-v0: {environment: bullet-halfcheetah, file: bullet/bullet-halfcheetah_medium.hdf5}
  bullet-halfcheetah-random-v0: {environment: bullet-halfcheetah, file: bullet/bullet-halfcheetah_random.hdf5}
  bullet-hopper-expert-v0: {environment: bullet-hopper, file: bullet/bullet-hopper_expert.hdf5}
  bullet-hopper-medium-expert-v0: {environment: bullet-hopper, file: bullet/bullet-hopper_medium_expert.hdf5}
  bullet-hopper-medium-replay-v0: {environment: bullet-hopper, file: bullet/bullet-hopper_medium_replay.hdf5}
  bullet-hopper-medium-v0: {environment: bullet-hopper, file: bullet/bullet-hopper_medium.hdf5}
  bullet-hopper-random-v0: {environment: bullet-hopper, file: bullet/bullet-hopper_random.hdf5}
  bullet-maze2d-large-v0:
    environment: bullet-maze2d-large
    file: bullet/bullet-maze2d-large-sparse.hdf5
    options: {horizon: 800}
  bullet-maze2d-medium-v0:
    environment: bullet-maze2d-medium
    file: bullet/bullet-maze2d-medium-sparse.hdf5
    options: {horizon: 600}
  bullet-maze2d-open-v0:
    environment: bullet-maze2d-open
    file: bullet/bullet-maze2d-open-sparse.hdf5
    options: {horizon: 150}
  bullet-maze2d-umaze-v0:
    environment: bullet-maze2d-umaze
    file: bullet/bullet-maze2d-umaze-sparse.hdf5
    options: {horizon: 300}
  bullet-walker2d-expert-v0: {environment: bullet-walker2d, file: bullet/bullet-walker2d_expert.hdf5}
  bullet-walker2d-medium-expert-v0: {environment: bullet-walker2d, file: bullet/bullet-walker2d_medium_expert.hdf5}
  bullet-walker2d-medium-replay-v0: {environment: bullet-walker2d, file: bullet/bullet-walker2d_medium_replay.hdf5}
  bullet-walker2d-medium-v0: {environment: bullet-walker2d, file: bullet/bullet-walker2d_medium.hdf5}
  bullet-walker2d-random-v0: {environment: bullet-walker2d, file: bullet/bullet-walker2d_random.hdf5}
