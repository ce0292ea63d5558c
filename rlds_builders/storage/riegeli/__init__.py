"""The Riegeli/records container: a file of checksummed, compressed chunks of records."""
