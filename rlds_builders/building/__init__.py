"""Execution of a sink: write tasks, worker processes, staging and the commit."""
