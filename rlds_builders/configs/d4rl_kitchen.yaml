name: rb_d4rl_kitchen
description: Human demonstrations of a Franka arm in a kitchen.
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
  kitchen: {min: 0.0, max: 4.0}

variants:
  kitchen-complete-v0: {environment: kitchen, file: kitchen/mini_kitchen_microwave_kettle_light_slider-v0.hdf5}
  kitchen-mixed-v0: {environment: kitchen, file: kitchen/kitchen_microwave_kettle_bottomburner_light-v0.hdf5}
  kitchen-partial-v0: {environment: kitchen, file: kitchen/kitchen_microwave_kettle_light_slider-v0.hdf5}
