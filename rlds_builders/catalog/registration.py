"""Registration of dataset families with TFDS, and lookup by name."""

import difflib
import os
import sys
from pathlib import Path

import tensorflow_datasets as tfds

from rlds_builders import configs
from rlds_builders.catalog.builder import CatalogBuilder
from rlds_builders.catalog.dataset_family import DatasetFamily
from rlds_builders.errors import UsageError
from rlds_builders.storage.directory_listing import list_data_files
from rlds_builders.storage.paths import PathLike

CATALOG_VARIABLE = "RLDS_BUILDERS_CATALOG"
YAML_SUFFIXES = (".yaml", ".yml")

_builders_by_name: dict[str, type[CatalogBuilder]] = {}


def list_builder_classes() -> list[type[CatalogBuilder]]:
    """Return the builder class of each registered family."""
    return list(_builders_by_name.values())


def register(path: PathLike) -> type[CatalogBuilder]:
    """Register the family in the YAML file at `path` with TFDS, and return its builder class.

    The class's `__module__` is the calling module, so that `tfds build that_module.py` finds it.
    """
    return _register_family(Path(path).expanduser(), sys._getframe(1).f_globals.get("__name__", __name__))


def register_defaults() -> None:
    """Register the bundled families, and those in the files and directories of `RLDS_BUILDERS_CATALOG`."""
    for path in list_data_files(Path(configs.__file__).parent, *YAML_SUFFIXES):
        builder_class = CatalogBuilder.create_family_class(DatasetFamily.from_yaml_file(path), __name__)
        _builders_by_name[builder_class.name] = builder_class
    for entry in filter(None, os.environ.get(CATALOG_VARIABLE, "").split(os.pathsep)):
        entry_path = Path(entry).expanduser()
        for path in list_data_files(entry_path, *YAML_SUFFIXES) if entry_path.is_dir() else [entry_path]:
            _register_family(path, __name__)


def _register_family(path: Path, module: str) -> type[CatalogBuilder]:
    family = DatasetFamily.from_yaml_file(path)
    name = family.declaration.name
    if existing_class := _builders_by_name.get(name):
        if not (
            existing_class.FAMILY.path.resolve() == path.resolve()
            and existing_class.FAMILY.declaration == family.declaration
        ):
            raise UsageError(
                f"{path}: the name {name} is already registered, from {existing_class.FAMILY.path}. Use "
                "another `name`, or restart Python if that file has changed."
            )
        return existing_class
    if name in tfds.list_builders(with_community_datasets=False):
        raise UsageError(f"{path}: TFDS already has a dataset named {name}. Use another `name`, such as my_{name}.")
    _builders_by_name[name] = CatalogBuilder.create_family_class(family, module)
    return _builders_by_name[name]


def find_variant(name: str) -> tuple[type[CatalogBuilder], str]:
    """Return the builder class and the variant name for `name`, which is `family/variant` or only a variant name."""
    datasets = {
        builder_class.FAMILY.format_full_name(variant): (builder_class, variant)
        for builder_class in list_builder_classes()
        for variant in builder_class.FAMILY.variants
    }
    matches = (
        [name] if name in datasets else [full_name for full_name, (_, variant) in datasets.items() if variant == name]
    )
    if len(matches) == 1:
        return datasets[matches[0]]
    if matches:
        raise UsageError(f"Several families have the variant {name}. Specify one of: {', '.join(matches)}.")
    if name in _builders_by_name:
        example_name = next(full_name for full_name, (builder, _) in datasets.items() if builder.name == name)
        raise UsageError(
            f"{name} is a family. Specify a variant, such as {example_name}. `rlds-builders list {name}` lists "
            "all of them."
        )
    full_names = {(variant or full_name).lower(): full_name for full_name, (_, variant) in datasets.items()}
    close_matches = difflib.get_close_matches(name.rpartition("/")[2].lower(), full_names, 1)
    hint = f" Did you mean {full_names[close_matches[0]]}?" if close_matches else ""
    raise UsageError(f"The catalog has no dataset {name!r}.{hint} `rlds-builders list` lists all datasets.")
