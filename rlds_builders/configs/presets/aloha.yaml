# ALOHA, Mobile ALOHA and ACT's simulated tasks: one episode_<n>.hdf5 file per episode.
#
# Alignment: the recorder (record_episodes.py) stores each action in the row of the observation that precedes it, as
# RLDS does, so no field is shifted. ACT's loader pairs real-robot observations with the previous row's action. That
# is a training choice, so this preset does not apply it.
# Rotation: the frames are stored upright, so they are not rotated.
# Channel order: compressed frames were encoded by OpenCV, and the hdf5 format restores their RGB order.
description: >-
  ALOHA preset: the state is qpos, and Mobile ALOHA's base_action is appended to action. Rows are not shifted and
  images are not rotated.
format: hdf5
steps:
  action: {from: [action, "*base_action"]} # A pattern, because only Mobile ALOHA has base_action.
profile: openx
