"""Transforms: sources that derive their episodes from other sources without copying them."""
