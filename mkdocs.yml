site_name: rlds-builders
site_description: Reinforcement-learning and robot data to RLDS and back
use_directory_urls: false # so that the built site also opens from a local directory

nav:
  - Start here: index.md
  - Guides:
      - guides/tfds.md
      - guides/own-files.md
      - guides/openvla.md
      - guides/lerobot.md
      - guides/pytorch.md
      - guides/record.md
      - guides/clean.md
      - guides/share.md
  - Concepts:
      - concepts.md
      - layout.md
  - Formats:
      - formats.md
      - d4rl.md
      - minari.md
      - envlogger.md
      - rl-unplugged.md
      - rlds-hdf5.md
      - arrays.md
      - robots.md
      - lerobot-export.md
  - Preparing data:
      - converting.md
      - configs.md
      - catalog.md
      - recording.md
      - inspecting.md
      - browser.md
      - cleaning.md
      - editing.md
      - sharing.md
      - scale.md
  - Training:
      - loading.md
      - training.md
      - normalising.md
      - mixing.md
      - tensorflow.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/extending.md
  - The project:
      - benchmarks.md
      - architecture.md

not_in_nav: /examples/
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # no request to another host
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "^__getitem__$"]
