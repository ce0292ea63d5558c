"""Each module implements the command of the same name as a function `run`, which contains its slow imports.

The docstring of `run` is the command's `--help` text: a summary, a blank line, and one example per line.
"""
