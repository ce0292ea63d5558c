name: rb_d4rl_maze2d
description: A point mass moves between random goals in a maze. Each file is one run, cut where a goal is reached.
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
  maze2d-eval-large-dense-v1: {min: 56.95455, max: 326.09647655082637}
  maze2d-eval-large-v1: {min: 16.4, max: 302.22}
  maze2d-eval-medium-dense-v1: {min: 42.28578, max: 235.5658957482388}
  maze2d-eval-medium-v1: {min: 13.07, max: 204.93}
  maze2d-eval-umaze-dense-v1: {min: 56.95455, max: 178.21373133248397}
  maze2d-eval-umaze-v1: {min: 36.63, max: 141.4}
  maze2d-large-dense-v0: {min: 27.38831, max: 215.09965671563742}
  maze2d-large-dense-v1: {min: 30.569041, max: 303.4857382709002}
  maze2d-large-v0: {min: 4.83, max: 191.99}
  maze2d-large-v1: {min: 6.7, max: 273.99}
  maze2d-medium-dense-v0: {min: 19.47762, max: 96.03474232952358}
  maze2d-medium-dense-v1: {min: 44.264742, max: 297.4552547777125}
  maze2d-medium-v0: {min: 5.77, max: 85.14}
  maze2d-medium-v1: {min: 13.13, max: 277.39}
  maze2d-open-dense-v0: {min: 11.17817, max: 27.166538620695782}
  maze2d-open-v0: {min: 0.01, max: 20.66}
  maze2d-umaze-dense-v0: {min: 23.249793, max: 81.78995240126592}
  maze2d-umaze-dense-v1: {min: 68.537689, max: 193.66285642381482}
  maze2d-umaze-v0: {min: 0.94, max: 62.6}
  maze2d-umaze-v1: {min: 23.85, max: 161.86}

variants:
  maze2d-eval-large-dense-v1: {environment: maze2d-eval-large-dense-v1, file: maze2d/maze2d-eval-large-dense-v1.hdf5}
  maze2d-eval-large-v1: {environment: maze2d-eval-large-v1, file: maze2d/maze2d-eval-large-sparse-v1.hdf5}
  maze2d-eval-medium-dense-v1: {environment: maze2d-eval-medium-dense-v1, file: maze2d/maze2d-eval-medium-dense-v1.hdf5}
  maze2d-eval-medium-v1: {environment: maze2d-eval-medium-v1, file: maze2d/maze2d-eval-medium-sparse-v1.hdf5}
  maze2d-eval-umaze-dense-v1: {environment: maze2d-eval-umaze-dense-v1, file: maze2d/maze2d-eval-umaze-dense-v1.hdf5}
  maze2d-eval-umaze-v1: {environment: maze2d-eval-umaze-v1, file: maze2d/maze2d-eval-umaze-sparse-v1.hdf5}
  maze2d-large-dense-v1: {environment: maze2d-large-dense-v1, file: maze2d/maze2d-large-dense-v1.hdf5}
  maze2d-large-v1: {environment: maze2d-large-v1, file: maze2d/maze2d-large-sparse-v1.hdf5}
  maze2d-medium-dense-v1: {environment: maze2d-medium-dense-v1, file: maze2d/maze2d-medium-dense-v1.hdf5}
  maze2d-medium-v1: {environment: maze2d-medium-v1, file: maze2d/maze2d-medium-sparse-v1.hdf5}
  maze2d-umaze-dense-v1: {environment: maze2d-umaze-dense-v1, file: maze2d/maze2d-umaze-dense-v1.hdf5}
  maze2d-umaze-v1: {environment: maze2d-umaze-v1, file: maze2d/maze2d-umaze-sparse-v1.hdf5}
  maze2d-large-dense-v0: {environment: maze2d-large-dense-v0, file: maze2d/maze2d-large-dense.hdf5}
  maze2d-large-v0: {environment: maze2d-large-v0, file: maze2d/maze2d-large-sparse.hdf5}
  maze2d-medium-dense-v0: {environment: maze2d-medium-dense-v0, file: maze2d/maze2d-medium-dense.hdf5}
  maze2d-medium-v0: {environment: maze2d-medium-v0, file: maze2d/maze2d-medium-sparse.hdf5}
  maze2d-open-dense-v0: {environment: maze2d-open-dense-v0, file: maze2d/maze2d-open-dense.hdf5}
  maze2d-open-v0: {environment: maze2d-open-v0, file: maze2d/maze2d-open-sparse.hdf5}
  maze2d-umaze-dense-v0: {environment: maze2d-umaze-dense-v0, file: maze2d/maze2d-umaze-dense.hdf5}
  maze2d-umaze-v0: {environment: maze2d-umaze-v0, file: maze2d/maze2d-umaze-sparse.hdf5}
