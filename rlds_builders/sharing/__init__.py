"""Transfer of datasets to and from shared storage, with checksums."""
