"""The format-independent data model: schemas, columns, episode headers, batches, images and video."""
