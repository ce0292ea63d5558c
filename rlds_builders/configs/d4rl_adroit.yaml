name: rb_d4rl_adroit
description: A 24-joint hand opens a door, hammers a nail, turns a pen and moves a ball.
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
  door: {min: -56.512833, max: 2880.5693087298737}
  hammer: {min: -274.856578, max: 12794.134825156867}
  pen: {min: 96.262799, max: 3076.8331017826877}
  relocate: {min: -6.425911, max: 4233.877797728884}

variants:
  door-cloned-v1: {environment: door, file: hand_dapg_v1/door-cloned-v1.hdf5}
  door-expert-v1: {environment: door, file: hand_dapg_v1/door-expert-v1.hdf5}
  door-human-v1: {environment: door, file: hand_dapg_v1/door-human-v1.hdf5}
  hammer-cloned-v1: {environment: hammer, file: hand_dapg_v1/hammer-cloned-v1.hdf5}
  hammer-expert-v1: {environment: hammer, file: hand_dapg_v1/hammer-expert-v1.hdf5}
  hammer-human-v1: {environment: hammer, file: hand_dapg_v1/hammer-human-v1.hdf5}
  pen-cloned-v1: {environment: pen, file: hand_dapg_v1/pen-cloned-v1.hdf5}
  pen-expert-v1: {environment: pen, file: hand_dapg_v1/pen-expert-v1.hdf5}
  pen-human-v1: {environment: pen, file: hand_dapg_v1/pen-human-v1.hdf5}
  relocate-cloned-v1: {environment: relocate, file: hand_dapg_v1/relocate-cloned-v1.hdf5}
  relocate-expert-v1: {environment: relocate, file: hand_dapg_v1/relocate-expert-v1.hdf5}
  relocate-human-v1: {environment: relocate, file: hand_dapg_v1/relocate-human-v1.hdf5}
  door-cloned-v0: {environment: door, file: hand_dapg/door-demos-v0-bc-combined.hdf5}
  door-expert-v0: {environment: door, file: hand_dapg/door-v0_expert_clipped.hdf5}
  door-human-v0: {environment: door, file: hand_dapg/door-v0_demos_clipped.hdf5}
  hammer-cloned-v0: {environment: hammer, file: hand_dapg/hammer-demos-v0-bc-combined.hdf5}
  hammer-expert-v0: {environment: hammer, file: hand_dapg/hammer-v0_expert_clipped.hdf5}
  hammer-human-v0: {environment: hammer, file: hand_dapg/hammer-v0_demos_clipped.hdf5}
  pen-cloned-v0: {environment: pen, file: hand_dapg/pen-demos-v0-bc-combined.hdf5}
  pen-expert-v0: {environment: pen, file: hand_dapg/pen-v0_expert_clipped.hdf5}
  pen-human-v0: {environment: pen, file: hand_dapg/pen-v0_demos_clipped.hdf5}
  relocate-cloned-v0: {environment: relocate, file: hand_dapg/relocate-demos-v0-bc-combined.hdf5}
  relocate-expert-v0: {environment: relocate, file: hand_dapg/relocate-v0_expert_clipped.hdf5}
  relocate-human-v0: {environment: relocate, file: hand_dapg/relocate-v0_demos_clipped.hdf5}
