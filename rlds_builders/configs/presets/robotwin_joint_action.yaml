# RoboTwin 2 before August 2026, with joint_action/vector. `--config robotwin` selects this file for such data.
#
# Action: despite its name, joint_action/vector contains the joint positions at the time of the row (get_obs in
# envs/_base_task.py): left arm, left gripper, right arm, right gripper. RoboTwin's policies use a row as the state and
# the next row as the action (policy/pi0/scripts/process_data.py), so an episode has one step fewer.
# Cameras: those scripts use head_camera as the main view, and left_camera and right_camera as the wrist cameras.
# Channel order: the frames were encoded by OpenCV, and the hdf5 format restores their RGB order.
description: >-
  RoboTwin preset: the state is joint_action/vector, and the action is its next row. left_camera and right_camera are
  on the wrists.
format: hdf5
steps:
  action: {from: "*action/vector"}
  observation/state: {from: "*action/vector"}
  observation/image: observation/head_camera/rgb
  observation/wrist_image: observation/right_camera/rgb
  observation/left_wrist_image: observation/left_camera/rgb
drop: ["*action/*"] # Per-arm duplicates of joint_action/vector.
shift: [action]
profile: openx
