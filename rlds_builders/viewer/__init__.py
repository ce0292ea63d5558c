"""The browser apps: `view` reviews and marks a dataset's episodes, and `play` records human demonstrations."""
