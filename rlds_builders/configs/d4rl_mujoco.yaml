name: rb_d4rl_mujoco
description: "Gym MuJoCo locomotion: HalfCheetah, Hopper, Walker2d and Ant."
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
  ant: {min: -325.6, max: 3879.7}
  halfcheetah: {min: -280.178953, max: 12135.0}
  hopper: {min: -20.272305, max: 3234.3}
  walker2d: {min: 1.629008, max: 4592.3}

# The `timeouts` of the medium-replay-v0 variants are unreliable, so `horizon` also ends their episodes.
variants:
  ant-expert-v2: {environment: ant, file: gym_mujoco_v2/ant_expert-v2.hdf5}
  ant-full-replay-v2: {environment: ant, file: gym_mujoco_v2/ant_full_replay-v2.hdf5}
  ant-medium-expert-v2: {environment: ant, file: gym_mujoco_v2/ant_medium_expert-v2.hdf5}
  ant-medium-replay-v2: {environment: ant, file: gym_mujoco_v2/ant_medium_replay-v2.hdf5}
  ant-medium-v2: {environment: ant, file: gym_mujoco_v2/ant_medium-v2.hdf5}
  ant-random-v2: {environment: ant, file: gym_mujoco_v2/ant_random-v2.hdf5}
  halfcheetah-expert-v2: {environment: halfcheetah, file: gym_mujoco_v2/halfcheetah_expert-v2.hdf5}
  halfcheetah-full-replay-v2: {environment: halfcheetah, file: gym_mujoco_v2/halfcheetah_full_replay-v2.hdf5}
  halfcheetah-medium-expert-v2: {environment: halfcheetah, file: gym_mujoco_v2/halfcheetah_medium_expert-v2.hdf5}
  halfcheetah-medium-replay-v2: {environment: halfcheetah, file: gym_mujoco_v2/halfcheetah_medium_replay-v2.hdf5}
  halfcheetah-medium-v2: {environment: halfcheetah, file: gym_mujoco_v2/halfcheetah_medium-v2.hdf5}
  halfcheetah-random-v2: {environment: halfcheetah, file: gym_mujoco_v2/halfcheetah_random-v2.hdf5}
  hopper-expert-v2: {environment: hopper, file: gym_mujoco_v2/hopper_expert-v2.hdf5}
  hopper-full-replay-v2: {environment: hopper, file: gym_mujoco_v2/hopper_full_replay-v2.hdf5}
  hopper-medium-expert-v2: {environment: hopper, file: gym_mujoco_v2/hopper_medium_expert-v2.hdf5}
  hopper-medium-replay-v2: {environment: hopper, file: gym_mujoco_v2/hopper_medium_replay-v2.hdf5}
  hopper-medium-v2: {environment: hopper, file: gym_mujoco_v2/hopper_medium-v2.hdf5}
  hopper-random-v2: {environment: hopper, file: gym_mujoco_v2/hopper_random-v2.hdf5}
  walker2d-expert-v2: {environment: walker2d, file: gym_mujoco_v2/walker2d_expert-v2.hdf5}
  walker2d-full-replay-v2: {environment: walker2d, file: gym_mujoco_v2/walker2d_full_replay-v2.hdf5}
  walker2d-medium-expert-v2: {environment: walker2d, file: gym_mujoco_v2/walker2d_medium_expert-v2.hdf5}
  walker2d-medium-replay-v2: {environment: walker2d, file: gym_mujoco_v2/walker2d_medium_replay-v2.hdf5}
  walker2d-medium-v2: {environment: walker2d, file: gym_mujoco_v2/walker2d_medium-v2.hdf5}
  walker2d-random-v2: {environment: walker2d, file: gym_mujoco_v2/walker2d_random-v2.hdf5}
  ant-expert-v1: {environment: ant, file: gym_mujoco_v1/ant_expert-v1.hdf5}
  ant-full-replay-v1: {environment: ant, file: gym_mujoco_v1/ant_full_replay-v1.hdf5}
  ant-medium-expert-v1: {environment: ant, file: gym_mujoco_v1/ant_medium_expert-v1.hdf5}
  ant-medium-replay-v1: {environment: ant, file: gym_mujoco_v1/ant_medium_replay-v1.hdf5}
  ant-medium-v1: {environment: ant, file: gym_mujoco_v1/ant_medium-v1.hdf5}
  ant-random-v1: {environment: ant, file: gym_mujoco_v1/ant_random-v1.hdf5}
  halfcheetah-expert-v1: {environment: halfcheetah, file: gym_mujoco_v1/halfcheetah_expert-v1.hdf5}
  halfcheetah-full-replay-v1: {environment: halfcheetah, file: gym_mujoco_v1/halfcheetah_full_replay-v1.hdf5}
  halfcheetah-medium-expert-v1: {environment: halfcheetah, file: gym_mujoco_v1/halfcheetah_medium_expert-v1.hdf5}
  halfcheetah-medium-replay-v1: {environment: halfcheetah, file: gym_mujoco_v1/halfcheetah_medium_replay-v1.hdf5}
  halfcheetah-medium-v1: {environment: halfcheetah, file: gym_mujoco_v1/halfcheetah_medium-v1.hdf5}
  halfcheetah-random-v1: {environment: halfcheetah, file: gym_mujoco_v1/halfcheetah_random-v1.hdf5}
  hopper-expert-v1: {environment: hopper, file: gym_mujoco_v1/hopper_expert-v1.hdf5}
  hopper-full-replay-v1: {environment: hopper, file: gym_mujoco_v1/hopper_full_replay-v1.hdf5}
  hopper-medium-expert-v1: {environment: hopper, file: gym_mujoco_v1/hopper_medium_expert-v1.hdf5}
  hopper-medium-replay-v1: {environment: hopper, file: gym_mujoco_v1/hopper_medium_replay-v1.hdf5}
  hopper-medium-v1: {environment: hopper, file: gym_mujoco_v1/hopper_medium-v1.hdf5}
  hopper-random-v1: {environment: hopper, file: gym_mujoco_v1/hopper_random-v1.hdf5}
  walker2d-expert-v1: {environment: walker2d, file: gym_mujoco_v1/walker2d_expert-v1.hdf5}
  walker2d-full-replay-v1: {environment: walker2d, file: gym_mujoco_v1/walker2d_full_replay-v1.hdf5}
  walker2d-medium-expert-v1: {environment: walker2d, file: gym_mujoco_v1/walker2d_medium_expert-v1.hdf5}
  walker2d-medium-replay-v1: {environment: walker2d, file: gym_mujoco_v1/walker2d_medium_replay-v1.hdf5}
  walker2d-medium-v1: {environment: walker2d, file: gym_mujoco_v1/walker2d_medium-v1.hdf5}
  walker2d-random-v1: {environment: walker2d, file: gym_mujoco_v1/walker2d_random-v1.hdf5}
  ant-expert-v0: {environment: ant, file: gym_mujoco/ant_expert.hdf5}
  ant-medium-expert-v0: {environment: ant, file: gym_mujoco/ant_medium_expert.hdf5}
  ant-medium-replay-v0: {environment: ant, file: gym_mujoco/ant_mixed.hdf5, options: {horizon: 1000}}
  ant-medium-v0: {environment: ant, file: gym_mujoco/ant_medium.hdf5}
  ant-random-expert-v0: {environment: ant, file: gym_mujoco/ant_random_expert.hdf5}
  ant-random-v0: {environment: ant, file: gym_mujoco/ant_random.hdf5}
  halfcheetah-expert-v0: {environment: halfcheetah, file: gym_mujoco/halfcheetah_expert.hdf5}
  halfcheetah-medium-expert-v0: {environment: halfcheetah, file: gym_mujoco/halfcheetah_medium_expert.hdf5}
  halfcheetah-medium-replay-v0:
    environment: halfcheetah
    file: gym_mujoco/halfcheetah_mixed.hdf5
    options: {horizon: 1000}
  halfcheetah-medium-v0: {environment: halfcheetah, file: gym_mujoco/halfcheetah_medium.hdf5}
  halfcheetah-random-v0: {environment: halfcheetah, file: gym_mujoco/halfcheetah_random.hdf5}
  hopper-expert-v0: {environment: hopper, file: gym_mujoco/hopper_expert.hdf5}
  hopper-medium-expert-v0: {environment: hopper, file: gym_mujoco/hopper_medium_expert.hdf5}
  hopper-medium-replay-v0: {environment: hopper, file: gym_mujoco/hopper_mixed.hdf5, options: {horizon: 1000}}
  hopper-medium-v0: {environment: hopper, file: gym_mujoco/hopper_medium.hdf5}
  hopper-random-v0: {environment: hopper, file: gym_mujoco/hopper_random.hdf5}
  walker2d-expert-v0: {environment: walker2d, file: gym_mujoco/walker2d_expert.hdf5}
  walker2d-medium-expert-v0: {environment: walker2d, file: gym_mujoco/walker2d_medium_expert.hdf5}
  walker2d-medium-replay-v0: {environment: walker2d, file: gym_mujoco/walker_mixed.hdf5, options: {horizon: 1000}}
  walker2d-medium-v0: {environment: walker2d, file: gym_mujoco/walker2d_medium.hdf5}
  walker2d-random-v0: {environment: walker2d, file: gym_mujoco/walker2d_random.hdf5}
