name: rb_rlu_locomotion
description: A humanoid and a rodent cross corridors and mazes, with a camera of their own.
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
    file: dm_locomotion_episodes/{task}/train
    shards: 100
    for_each:
      task:
        [humanoid_corridor, humanoid_gaps, humanoid_walls, rodent_bowl_escape, rodent_gaps, rodent_mazes,
         rodent_two_touch]
