# LIBERO's demos, as published or as OpenVLA's script regenerates them: one file for each task, or a suite's folder.
#
# Alignment: LIBERO's generator (scripts/create_dataset.py) steps the simulator and then records, so a row's
# observation is the result of that row's action. Its files have the attribute problem_info, and `benchmark` shifts
# those. Regenerated files have no attributes and record first, so they are not shifted, and their instruction is their
# name. To decide for yourself, add `shift: [action]` or `shift: []`.
# Rotation: frames are stored as OpenGL renders them, upside down. OpenVLA's evaluation script turns the simulator's
# frames by 180 degrees, so training frames must be turned alike. That leaves them upright but mirrored; for the view
# that a camera would have, replace `rotate: 180` with `flip: vertical`, and do the same when you evaluate.
# Gripper: stored as the simulator takes it, -1 for open and 1 for closed. The printed settings map it for OpenVLA.
description: >-
  LIBERO preset: images are rotated by 180 degrees, as OpenVLA's evaluation rotates them. Rows are shifted only in
  LIBERO's own files, which record after acting and have the attribute problem_info.
format: robomimic
benchmark: libero
steps:
  observation/state: {from: [observation/ee_states, observation/gripper_states]}
keep: [observation, action, "reward*", "episode_metadata*"] # patterns, since a file may have neither
images: {rotate: 180}
profile: openx
