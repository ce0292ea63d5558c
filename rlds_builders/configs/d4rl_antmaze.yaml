name: rb_d4rl_antmaze
description: An ant walks to a goal in a maze, for a sparse reward.
homepage: https://github.com/Farama-Foundation/D4RL
license: CC-BY-4.0
citation: >-
  @misc{fu2020d4rl, title={D4RL: Datasets for Deep Data-Driven Reinforcement Learning},
  author={Justin Fu and Aviral Kumar and Ofir Nachum and George Tucker and Sergey Levine},
  year={2020}, eprint={2004.07219}, archivePrefix={arXiv}}
format: d4rl
base_url: http://rail.eecs.berkeley.edu/datasets/offline_rl
options: {boundaries: antmaze}

reference_scores:
  antmaze-large: {min: 0.0, max: 1.0}
  antmaze-medium: {min: 0.0, max: 1.0}
  antmaze-umaze: {min: 0.0, max: 1.0}

variants:
  antmaze-large-diverse-v2:
    environment: antmaze-large
    file: ant_maze_v2/Ant_maze_hardest-maze_noisy_multistart_True_multigoal_True_sparse_fixed.hdf5
  antmaze-large-play-v2:
    environment: antmaze-large
    file: ant_maze_v2/Ant_maze_hardest-maze_noisy_multistart_True_multigoal_False_sparse_fixed.hdf5
  antmaze-medium-diverse-v2:
    environment: antmaze-medium
    file: ant_maze_v2/Ant_maze_big-maze_noisy_multistart_True_multigoal_True_sparse_fixed.hdf5
  antmaze-medium-play-v2:
    environment: antmaze-medium
    file: ant_maze_v2/Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse_fixed.hdf5
  antmaze-umaze-diverse-v2:
    environment: antmaze-umaze
    file: ant_maze_v2/Ant_maze_u-maze_noisy_multistart_True_multigoal_True_sparse_fixed.hdf5
  antmaze-umaze-v2:
    environment: antmaze-umaze
    file: ant_maze_v2/Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse_fixed.hdf5
  antmaze-large-diverse-v1:
    environment: antmaze-large
    file: ant_maze_v1/Ant_maze_large_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-large-play-v1:
    environment: antmaze-large
    file: ant_maze_v1/Ant_maze_large_noisy_multistart_True_multigoal_False_sparse.hdf5
  antmaze-medium-diverse-v1:
    environment: antmaze-medium
    file: ant_maze_v1/Ant_maze_medium_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-medium-play-v1:
    environment: antmaze-medium
    file: ant_maze_v1/Ant_maze_medium_noisy_multistart_True_multigoal_False_sparse.hdf5
  antmaze-umaze-diverse-v1:
    environment: antmaze-umaze
    file: ant_maze_v1/Ant_maze_umaze_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-umaze-v1:
    environment: antmaze-umaze
    file: ant_maze_v1/Ant_maze_umaze_noisy_multistart_False_multigoal_False_sparse.hdf5
  antmaze-eval-large-diverse-v0:
    environment: antmaze-large
    file: ant_maze_new/Ant_maze_large_eval_noisy_multistart_True_multigoal_False_sparse.hdf5
  antmaze-eval-large-play-v0:
    environment: antmaze-large
    file: ant_maze_new/Ant_maze_large_eval_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-eval-medium-diverse-v0:
    environment: antmaze-medium
    file: ant_maze_new/Ant_maze_medium_eval_noisy_multistart_True_multigoal_False_sparse.hdf5
  antmaze-eval-medium-play-v0:
    environment: antmaze-medium
    file: ant_maze_new/Ant_maze_medium_eval_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-eval-umaze-diverse-v0:
    environment: antmaze-umaze
    file: ant_maze_new/Ant_maze_umaze_eval_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-eval-umaze-v0:
    environment: antmaze-umaze
    file: ant_maze_new/Ant_maze_umaze_eval_noisy_multistart_True_multigoal_False_sparse.hdf5
  antmaze-large-diverse-v0:
    environment: antmaze-large
    file: ant_maze_new/Ant_maze_hardest-maze_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-large-play-v0:
    environment: antmaze-large
    file: ant_maze_new/Ant_maze_hardest-maze_noisy_multistart_True_multigoal_False_sparse.hdf5
  antmaze-medium-diverse-v0:
    environment: antmaze-medium
    file: ant_maze_new/Ant_maze_big-maze_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-medium-play-v0:
    environment: antmaze-medium
    file: ant_maze_new/Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse.hdf5
  antmaze-umaze-diverse-v0:
    environment: antmaze-umaze
    file: ant_maze_new/Ant_maze_u-maze_noisy_multistart_True_multigoal_True_sparse.hdf5
  antmaze-umaze-v0:
    environment: antmaze-umaze
    file: ant_maze_new/Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse.hdf5
