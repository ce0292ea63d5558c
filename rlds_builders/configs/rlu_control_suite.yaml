name: rb_rlu_control_suite
description: Nine tasks of the DeepMind Control Suite, from states.
homepage: https://github.com/google-deepmind/deepmind-research/tree/master/rl_unplugged
license: Apache-2.0 for the repository, whose README names no separate licence for the data
citation: >-
  @misc{gulcehre2020rl, title={RL Unplugged: Benchmarks for Offline Reinforcement Learning},
  author={Caglar Gulcehre and Ziyu Wang and Alexander Novikov and others},
  year={2020}, eprint={2006.13888}, archivePrefix={arXiv}}
format: rl-unplugged
base_url: https://storage.googleapis.com/rl_unplugged

# Each record is one episode. The source publishes no reference scores.
variants:
  "{task}":
    environment: "{task}"
    file: dm_control_suite_episodes/{task}/train
    shards: 100
    for_each:
      task:
        [cartpole_swingup, cheetah_run, finger_turn_hard, fish_swim, humanoid_run, manipulator_insert_ball,
         manipulator_insert_peg, walker_stand, walker_walk]
