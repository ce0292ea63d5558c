# Raw DROID: one trajectory.h5 file per episode. The frames are in separate video files, which are not read.
#
# Action: the recorder stores each command in several representations (create_action_dict in droid/franka/robot.py).
# This preset selects the one that OpenVLA trains on: the end effector's velocity, then the gripper's position. The
# gripper keeps its recorded convention, 0 for open and 1 for closed, whereas OpenVLA's DROID data inverts it.
# For joint space, replace cartesian_velocity with joint_velocity, and cartesian_position with joint_positions.
# Alignment: collect_trajectory stores each action in the row of the preceding observation, so no field is shifted.
# Instruction: current_task is only the task assigned to the operator, so --instruction takes precedence over it.
description: >-
  DROID preset: the action is the end effector's velocity and the gripper's position, and the state is their positions.
  The videos are not read.
format: hdf5
steps:
  action: [action/cartesian_velocity, action/gripper_position]
  observation/state: [observation/robot_state/cartesian_position, observation/robot_state/gripper_position]
episode:
  episode_metadata/task: episode_metadata/current_task
drop: ["action/*"]
profile: openx
