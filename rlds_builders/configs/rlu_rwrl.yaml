name: rb_rlu_rwrl
description: Four tasks of the Real-World RL suite, with and without its easy combined challenge, in five sizes.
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
  cartpole_swingup_combined_challenge_none_1_percent:
    environment: cartpole_swingup_combined_challenge_none
    file: rwrl/combined_challenge_none/cartpole/swingup/1_percent/episodes.tfrecord
    shards: 3
  cartpole_swingup_combined_challenge_none_5_percent:
    environment: cartpole_swingup_combined_challenge_none
    file: rwrl/combined_challenge_none/cartpole/swingup/5_percent/episodes.tfrecord
    shards: 3
  cartpole_swingup_combined_challenge_none_20_percent:
    environment: cartpole_swingup_combined_challenge_none
    file: rwrl/combined_challenge_none/cartpole/swingup/20_percent/episodes.tfrecord
    shards: 6
  cartpole_swingup_combined_challenge_none_40_percent:
    environment: cartpole_swingup_combined_challenge_none
    file: rwrl/combined_challenge_none/cartpole/swingup/40_percent/episodes.tfrecord
    shards: 6
  cartpole_swingup_combined_challenge_none_100_percent:
    environment: cartpole_swingup_combined_challenge_none
    file: rwrl/combined_challenge_none/cartpole/swingup/100_percent/episodes.tfrecord
    shards: 7
  quadruped_walk_combined_challenge_none_1_percent:
    environment: quadruped_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/quadruped/walk/1_percent/episodes.tfrecord
    shards: 3
  quadruped_walk_combined_challenge_none_5_percent:
    environment: quadruped_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/quadruped/walk/5_percent/episodes.tfrecord
    shards: 3
  quadruped_walk_combined_challenge_none_20_percent:
    environment: quadruped_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/quadruped/walk/20_percent/episodes.tfrecord
    shards: 4
  quadruped_walk_combined_challenge_none_40_percent:
    environment: quadruped_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/quadruped/walk/40_percent/episodes.tfrecord
    shards: 7
  quadruped_walk_combined_challenge_none_100_percent:
    environment: quadruped_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/quadruped/walk/100_percent/episodes.tfrecord
    shards: 10
  walker_walk_combined_challenge_none_1_percent:
    environment: walker_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/walker/walk/1_percent/episodes.tfrecord
    shards: 3
  walker_walk_combined_challenge_none_5_percent:
    environment: walker_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/walker/walk/5_percent/episodes.tfrecord
    shards: 6
  walker_walk_combined_challenge_none_20_percent:
    environment: walker_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/walker/walk/20_percent/episodes.tfrecord
    shards: 14
  walker_walk_combined_challenge_none_40_percent:
    environment: walker_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/walker/walk/40_percent/episodes.tfrecord
    shards: 48
  walker_walk_combined_challenge_none_100_percent:
    environment: walker_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/walker/walk/100_percent/episodes.tfrecord
    shards: 94
  humanoid_walk_combined_challenge_none_1_percent:
    environment: humanoid_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/humanoid/walk/1_percent/episodes.tfrecord
    shards: 9
  humanoid_walk_combined_challenge_none_5_percent:
    environment: humanoid_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/humanoid/walk/5_percent/episodes.tfrecord
    shards: 123
  humanoid_walk_combined_challenge_none_20_percent:
    environment: humanoid_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/humanoid/walk/20_percent/episodes.tfrecord
    shards: 125
  humanoid_walk_combined_challenge_none_40_percent:
    environment: humanoid_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/humanoid/walk/40_percent/episodes.tfrecord
    shards: 344
  humanoid_walk_combined_challenge_none_100_percent:
    environment: humanoid_walk_combined_challenge_none
    file: rwrl/combined_challenge_none/humanoid/walk/100_percent/episodes.tfrecord
    shards: 391
  cartpole_swingup_combined_challenge_easy_1_percent:
    environment: cartpole_swingup_combined_challenge_easy
    file: rwrl/combined_challenge_easy/cartpole/swingup/1_percent/episodes.tfrecord
    shards: 2
  cartpole_swingup_combined_challenge_easy_5_percent:
    environment: cartpole_swingup_combined_challenge_easy
    file: rwrl/combined_challenge_easy/cartpole/swingup/5_percent/episodes.tfrecord
    shards: 3
  cartpole_swingup_combined_challenge_easy_20_percent:
    environment: cartpole_swingup_combined_challenge_easy
    file: rwrl/combined_challenge_easy/cartpole/swingup/20_percent/episodes.tfrecord
    shards: 8
  cartpole_swingup_combined_challenge_easy_40_percent:
    environment: cartpole_swingup_combined_challenge_easy
    file: rwrl/combined_challenge_easy/cartpole/swingup/40_percent/episodes.tfrecord
    shards: 8
  cartpole_swingup_combined_challenge_easy_100_percent:
    environment: cartpole_swingup_combined_challenge_easy
    file: rwrl/combined_challenge_easy/cartpole/swingup/100_percent/episodes.tfrecord
    shards: 14
  quadruped_walk_combined_challenge_easy_1_percent:
    environment: quadruped_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/quadruped/walk/1_percent/episodes.tfrecord
    shards: 3
  quadruped_walk_combined_challenge_easy_5_percent:
    environment: quadruped_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/quadruped/walk/5_percent/episodes.tfrecord
    shards: 3
  quadruped_walk_combined_challenge_easy_20_percent:
    environment: quadruped_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/quadruped/walk/20_percent/episodes.tfrecord
    shards: 9
  quadruped_walk_combined_challenge_easy_40_percent:
    environment: quadruped_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/quadruped/walk/40_percent/episodes.tfrecord
    shards: 10
  quadruped_walk_combined_challenge_easy_100_percent:
    environment: quadruped_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/quadruped/walk/100_percent/episodes.tfrecord
    shards: 15
  walker_walk_combined_challenge_easy_1_percent:
    environment: walker_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/walker/walk/1_percent/episodes.tfrecord
    shards: 11
  walker_walk_combined_challenge_easy_5_percent:
    environment: walker_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/walker/walk/5_percent/episodes.tfrecord
    shards: 17
  walker_walk_combined_challenge_easy_20_percent:
    environment: walker_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/walker/walk/20_percent/episodes.tfrecord
    shards: 78
  walker_walk_combined_challenge_easy_40_percent:
    environment: walker_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/walker/walk/40_percent/episodes.tfrecord
    shards: 137
  walker_walk_combined_challenge_easy_100_percent:
    environment: walker_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/walker/walk/100_percent/episodes.tfrecord
    shards: 371
  humanoid_walk_combined_challenge_easy_1_percent:
    environment: humanoid_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/humanoid/walk/1_percent/episodes.tfrecord
    shards: 18
  humanoid_walk_combined_challenge_easy_5_percent:
    environment: humanoid_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/humanoid/walk/5_percent/episodes.tfrecord
    shards: 98
  humanoid_walk_combined_challenge_easy_20_percent:
    environment: humanoid_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/humanoid/walk/20_percent/episodes.tfrecord
    shards: 244
  humanoid_walk_combined_challenge_easy_40_percent:
    environment: humanoid_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/humanoid/walk/40_percent/episodes.tfrecord
    shards: 410
  humanoid_walk_combined_challenge_easy_100_percent:
    environment: humanoid_walk_combined_challenge_easy
    file: rwrl/combined_challenge_easy/humanoid/walk/100_percent/episodes.tfrecord
    shards: 769
