"""The converters: one module or package per external format, each of which lists its formats in `FORMATS`."""
