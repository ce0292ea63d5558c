"""Heuristics that detect bad demos.

Each episode is measured as it is read, and then compared with the other episodes.
"""
