"""The count, mean, standard deviation, min, max and percentiles of each step field."""
