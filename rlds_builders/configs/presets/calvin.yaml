description: Read as CALVIN, with the relative actions that its baselines train on.
format: hdf5
options:
  action: rel_actions
steps:
  observation/state: robot_obs
  observation/image: observation/rgb_static
  observation/wrist_image: observation/rgb_gripper
  absolute_action: actions
