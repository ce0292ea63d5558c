"""The schema of a catalog YAML file, which declares one dataset family and the files of each variant."""

import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from rlds_builders.configuration.yaml_files import StrictModel, load_yaml
from rlds_builders.errors import UsageError
from rlds_builders.formats import registry
from rlds_builders.formats.dataset_names import is_tfds_name
from rlds_builders.formats.shard_names import MAX_SHARDS
from rlds_builders.rlds.dataset_paths import DEFAULT_VERSION

SHARDED_FORMAT = "rl-unplugged"
UNNAMED_VARIANT = ""  # The variant name of the single dataset of a family that declares no variants.

_MAX_VARIANTS = 10_000
_PLACEHOLDER_PATTERN = re.compile(r"\{(\w+)\}")


class ReferenceScores(StrictModel):
    min: pydantic.FiniteFloat
    max: pydantic.FiniteFloat


class _VariantSettings(StrictModel):
    """Settings that a variant can specify, or that a family can specify as defaults for all its variants."""

    file: str | None = None
    shards: int | None = pydantic.Field(default=None, ge=1, le=MAX_SHARDS)
    format: str | None = None
    options: dict[str, Any] = pydantic.Field(default_factory=dict)
    environment: str | None = None
    description: str = ""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, settings: Any) -> Any:
        """Treat each key of `settings` whose value is null as absent."""
        if isinstance(settings, dict):
            return {key: value for key, value in settings.items() if value is not None}
        return {} if settings is None else settings

    @pydantic.field_validator("format")
    @classmethod
    def _validate_format(cls, name: str | None) -> str | None:
        try:
            return name and registry.get_format(name).name
        except UsageError as error:
            raise ValueError(str(error)) from None


class _VariantEntry(_VariantSettings):
    for_each: dict[str, Annotated[list[str], pydantic.Field(min_length=1)]] = pydantic.Field(default_factory=dict)


class FamilyDeclaration(_VariantSettings):
    name: str
    version: str = DEFAULT_VERSION
    homepage: str = ""
    license: str = ""
    citation: str = ""
    base_url: str = ""
    reference_scores: dict[str, ReferenceScores] = pydantic.Field(default_factory=dict)  # By environment name.
    variants: dict[str, _VariantEntry] = pydantic.Field(default_factory=dict)

    @pydantic.field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not is_tfds_name(name):
            raise ValueError(f"expected lower-case letters, digits and '_', starting with a letter; found {name!r}")
        return name

    @pydantic.field_validator("version")
    @classmethod
    def _validate_version(cls, version: str) -> str:
        if not re.fullmatch(r"((0|[1-9][0-9]*)\.){2}(0|[1-9][0-9]*)", version):
            raise ValueError(
                f"expected three numbers, such as 1.0.0; found {version!r}. Use the form MAJOR.MINOR.PATCH"
            )
        return version


@dataclass(frozen=True)
class DatasetVariant:
    """One dataset, with the defaults of its family applied."""

    file: str  # Absolute, or relative to the family's `base_url`. For shards, the prefix before `-00000-of-00100`.
    shard_count: int | None
    format: str | None
    options: dict[str, Any]
    description: str
    metadata: dict[str, Any]


@dataclass(frozen=True)
class DatasetFamily:
    path: Path
    declaration: FamilyDeclaration
    variants: dict[str, DatasetVariant]

    @classmethod
    def from_yaml_file(cls, path: Path) -> Self:
        """Load the YAML file at `path`, and expand each `for_each` into one variant per combination of values."""
        declaration = load_yaml(path, FamilyDeclaration)
        entries = declaration.variants or {UNNAMED_VARIANT: _VariantEntry()}
        variant_count = sum(math.prod(map(len, entry.for_each.values())) for entry in entries.values())
        if variant_count > _MAX_VARIANTS:
            raise UsageError(
                f"{path}: the file declares {variant_count:,} variants; expected at most {_MAX_VARIANTS:,}. "
                "Shorten the `for_each` lists, or split the family into several files."
            )
        variants: dict[str, DatasetVariant] = {}
        for pattern, entry in entries.items():
            error_prefix = f"{path}: variants.{pattern}" if declaration.variants else str(path)
            for combination in itertools.product(*entry.for_each.values()):
                placeholder_values = dict(zip(entry.for_each, combination, strict=True))
                name = _expand_placeholders(pattern, placeholder_values, error_prefix)
                if name in variants:
                    raise UsageError(
                        f"{error_prefix}: the variant {name} is declared twice; expected unique names. Rename one "
                        "variant, or use every `for_each` key in its name."
                    )
                if declaration.variants and not re.fullmatch(r"\w[\w+.-]*", name, re.ASCII):
                    raise UsageError(
                        f"{error_prefix}: expected a name of letters, digits and '_+.-', found {name!r}. Rename "
                        "the variant."
                    )
                variants[name] = _create_variant(declaration, entry, placeholder_values, error_prefix)
        used_environments = {variant.metadata.get("environment") for variant in variants.values()}
        for environment in sorted(declaration.reference_scores.keys() - used_environments):
            raise UsageError(
                f"{path}: reference_scores.{environment}: no variant has that environment. Set `environment: "
                f"{environment}` in a variant, or remove the scores."
            )
        return cls(path.absolute(), declaration, variants)

    @property
    def base_location(self) -> str:
        """The URL or directory that relative `file` values are resolved against."""
        return resolve_location(str(self.path.parent), self.declaration.base_url)

    def format_full_name(self, variant: str) -> str:
        return f"{self.declaration.name}/{variant}".rstrip("/")


def is_url(location: str) -> bool:
    return "://" in location


def resolve_location(base_location: str, location: str) -> str:
    """Return `location` resolved against the URL or directory `base_location`, unless it is absolute or a URL."""
    if is_url(location):
        return location
    path = Path(location).expanduser()
    if path.is_absolute() or not is_url(base_location):
        return str(Path(base_location).expanduser() / path)
    return f"{base_location.rstrip('/')}/{path.as_posix()}"


def _create_variant(
    family: FamilyDeclaration, entry: _VariantEntry, placeholder_values: dict[str, str], error_prefix: str
) -> DatasetVariant:
    """Return the variant that `entry` declares, with the defaults of `family` and `placeholder_values` applied."""
    file, shard_count = entry.file or family.file, entry.shards or family.shards
    format = entry.format or family.format or (SHARDED_FORMAT if shard_count else None)
    if not file:
        raise UsageError(f"{error_prefix}: the key `file` is missing. Set it in the variant or in the family.")
    if shard_count and format != SHARDED_FORMAT:
        raise UsageError(
            f"{error_prefix}: `shards` requires the format {SHARDED_FORMAT}; got {format}. Remove `shards`, and set "
            "`file` to the directory."
        )
    metadata: dict[str, Any] = {}
    if environment := entry.environment or family.environment:
        metadata["environment"] = _expand_placeholders(environment, placeholder_values, error_prefix)
        if scores := family.reference_scores.get(metadata["environment"]):
            metadata |= {"ref_min_score": scores.min, "ref_max_score": scores.max}
    options = {name.replace("-", "_"): value for name, value in (family.options | entry.options).items()}
    return DatasetVariant(
        _expand_placeholders(file, placeholder_values, error_prefix),
        shard_count,
        format,
        options,
        entry.description,
        metadata,
    )


def _expand_placeholders(text: str, placeholder_values: dict[str, str], error_prefix: str) -> str:
    for name in _PLACEHOLDER_PATTERN.findall(text):
        if name not in placeholder_values:
            raise UsageError(
                f"{error_prefix}: {text} uses {{{name}}}, which is not a key of for_each. The defined keys are "
                f"{list(placeholder_values)}. Add {name} to `for_each`, or remove the placeholder."
            )
    return _PLACEHOLDER_PATTERN.sub(lambda match: placeholder_values[match[1]], text)
