"""A self-contained HTML report on a dataset. The data is embedded as JSON, and scripts render it.

`viewer` reuses the episode list and the player.
"""
