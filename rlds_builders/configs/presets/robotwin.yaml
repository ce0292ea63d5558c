# RoboTwin 2: a task's `data` directory, with one HDF5 file per episode. RoboTwin 1 saves pickles, which are not read.
# For files from before August 2026, which have joint_action/vector, `--config robotwin` uses robotwin_joint_action.yaml.
#
# Action: the recorder (create_xpolicylab_hdf5) stores each row's joint positions under state/ and the next row's under
# action/, so no field is shifted. The order matches XPolicyLab's LeRobot converter: left arm, left gripper, right arm,
# right gripper.
# Channel order: a JPEG with the comment XPL-RGB1 is RGB. The hdf5 format restores the RGB order of any other JPEG.
description: >-
  RoboTwin preset: the state and the action are the joints of the left arm, its gripper, the right arm and its gripper.
  Rows are not shifted.
format: hdf5
steps:
  action:
    - action/left_arm_joint_states
    - action/left_ee_joint_states
    - action/right_arm_joint_states
    - action/right_ee_joint_states
  observation/state:
    - observation/state/left_arm_joint_states
    - observation/state/left_ee_joint_states
    - observation/state/right_arm_joint_states
    - observation/state/right_ee_joint_states
  observation/image: observation/vision/cam_head/colors
  observation/wrist_image: observation/vision/cam_right_wrist/colors
  observation/left_wrist_image: observation/vision/cam_left_wrist/colors
drop: ["action/*", "observation/state/*"] # The remaining fields in these groups are end effector poses.
profile: openx
