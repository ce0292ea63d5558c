"""D4RL and RL Unplugged as TFDS builders. Importing this package registers them for `tfds.load`.

It also registers the YAML files that are listed in the environment variable `RLDS_BUILDERS_CATALOG`.
"""

from rlds_builders.catalog.builder import CatalogBuilder
from rlds_builders.catalog.registration import list_builder_classes, register, register_defaults

__all__ = ["CatalogBuilder", "list_builder_classes", "register"]

register_defaults()
