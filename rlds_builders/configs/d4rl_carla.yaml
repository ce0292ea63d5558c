name: rb_d4rl_carla
description: Driving from pixels in the CARLA simulator. The images are stored as flat arrays.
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
  carla-lane: {min: -0.8503839912088142, max: 1023.5784385429523}
  carla-town: {min: -114.81579500772153, max: 2440.1772022247314}

# These files may have no `timeouts`, so `horizon` also ends an episode.
variants:
  carla-lane-render-v0:
    environment: carla-lane
    file: carla/carla_lane_follow-v0.hdf5
    options: {horizon: 250}
  carla-lane-v0:
    environment: carla-lane
    file: carla/carla_lane_follow_flat-v0.hdf5
    options: {horizon: 250}
  carla-town-full-v0:
    environment: carla-town
    file: carla/carla_town_flat-v0.hdf5
    options: {horizon: 1000}
  carla-town-v0:
    environment: carla-town
    file: carla/carla_town_subsamp_flat-v0.hdf5
    options: {horizon: 1000}
