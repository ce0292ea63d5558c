"""Batches of steps, transitions and windows for training."""
