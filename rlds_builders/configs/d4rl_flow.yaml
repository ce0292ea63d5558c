name: rb_d4rl_flow
description: Traffic control on a ring road and at a merge.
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
  flow-merge: {min: 118.67993, max: 330.03179}
  flow-ring: {min: -165.22, max: 24.42}

# The generator writes no `timeouts`, so `horizon` also ends an episode.
variants:
  flow-merge-controller-v0:
    environment: flow-merge
    file: flow/flow-merge-v0-idm.hdf5
    options: {horizon: 750}
  flow-merge-random-v0:
    environment: flow-merge
    file: flow/flow-merge-v0-random.hdf5
    options: {horizon: 750}
  flow-ring-controller-v0:
    environment: flow-ring
    file: flow/flow-ring-v0-idm.hdf5
    options: {horizon: 500}
  flow-ring-random-v0:
    environment: flow-ring
    file: flow/flow-ring-v0-random.hdf5
    options: {horizon: 500}
