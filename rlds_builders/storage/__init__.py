"""Low-level file access: paths and URLs, caches, HDF5, .npz, Zarr, Riegeli, CSV and JSON."""
