"""Summaries, checks and the HTML report."""
