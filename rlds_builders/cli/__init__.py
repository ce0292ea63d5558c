"""The `rlds-builders` command."""
