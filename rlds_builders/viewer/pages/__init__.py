"""The static files of `view` and `play`. They import the episode list and the player from `inspection/report`."""
