"""Benchmarks of rlds-builders against baselines, on seeded inputs. Run one with `python -m benchmarks.NAME`."""
