from pathlib import Path
from typing import Annotated

import typer

from rlds_builders.errors import UsageError


def run(
    query: Annotated[
        str, typer.Argument(metavar="[QUERY]", help="A URL, a directory, a catalog YAML file, or part of a name.")
    ] = "",
) -> None:
    """List the catalog, or the datasets at a URL or in a directory.

    rlds-builders list hopper
    rlds-builders list shared/team
    """
    is_yaml = query.lower().endswith((".yaml", ".yml"))
    if query and not is_yaml and ("://" in query or query.startswith(("/", ".", "~")) or Path(query).exists()):
        from rlds_builders.sharing.listing import list_datasets

        print("\n".join(map(str, list_datasets(query))) or f"There are no datasets at {query}.")
        return

    from rlds_builders import catalog
    from rlds_builders.catalog.dataset_family import DatasetFamily, resolve_location

    families = (
        [DatasetFamily.from_yaml_file(Path(query).expanduser())]
        if is_yaml
        else [builder.FAMILY for builder in catalog.list_builder_classes()]
    )
    locations = {
        family.format_full_name(name): resolve_location(family.base_location, variant.file)
        + (f" ({variant.shard_count} shards)" * bool(variant.shard_count))
        for family in families
        for name, variant in family.variants.items()
        if is_yaml or query.lower() in family.format_full_name(name).lower()
    }
    if not locations:
        raise UsageError(
            f"{query}: there is no such directory, and no dataset name in the catalog contains this text. Run "
            "`list` without a query to print every name."
        )
    name_width = max(map(len, locations))
    print("\n".join(f"{name:{name_width}}  {location}" for name, location in locations.items()))
