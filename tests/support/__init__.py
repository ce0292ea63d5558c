"""Shared test helpers: generated datasets, reference readers, local servers and the command line."""
