name: rb_rlu_dmlab
description: R2D2 agents in five DeepMind Lab levels, while they learned and from trained snapshots.
homepage: https://github.com/google-deepmind/deepmind-research/tree/master/rl_unplugged
license: Apache-2.0 for the repository, whose README names no separate licence for the data
citation: >-
  @misc{gulcehre2021rbve, title={Regularized Behavior Value Estimation},
  author={Caglar Gulcehre and Sergio Gomez Colmenarejo and Ziyu Wang and others},
  year={2021}, eprint={2103.09575}, archivePrefix={arXiv}}
format: rl-unplugged
base_url: https://storage.googleapis.com/rl_unplugged

# Each record is one episode. The source publishes no reference scores.
variants:
  "{level}_training_{run}":
    environment: "{level}"
    file: dmlab/{level}/training_{run}/tfrecord
    shards: 500
    for_each:
      level:
        [seekavoid_arena_01, explore_object_rewards_few, explore_object_rewards_many, rooms_select_nonmatching_object,
         rooms_watermaze]
      run: [0, 1, 2]
  "seekavoid_arena_01_snapshot_{snapshot}_eps_{epsilon}":
    environment: seekavoid_arena_01
    file: dmlab/seekavoid_arena_01/snapshot_{snapshot}_eps_{epsilon}/tfrecord
    shards: 500
    for_each:
      snapshot: [0, 1]
      epsilon: ["0.0", "0.01", "0.25"]
