"""The export manifest, which stores all data that the format of an export cannot represent."""

import base64
import zlib
from dataclasses import dataclass
from typing import Any

from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError
from rlds_builders.formats.patch import Patch
from rlds_builders.formats.provenance import FORMAT_VERSION, Provenance
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import typed_json

MANIFEST_KEY = "rlds_builders"  # The name of the attribute, key or file that contains the manifest.
_MAX_BYTES = 1 << 30


@dataclass
class ExportManifest:
    """The data that restores the original dataset from the files of an export."""

    provenance: Provenance
    schema: Schema
    splits: dict[str, Array]
    patch: Patch
    metadata: dict[str, Any]  # The entries that the format does not store exactly.
    synthesized_keys: list[str]  # The keys of the format's native metadata that the original dataset did not have.
    # Format-specific data from the sink for its reader: the location of each field, and values that detect edits.
    field_locations: Any
    chunks: dict[str, Array]  # From `EpisodeListing.describe_chunks`.
    format_version: int = FORMAT_VERSION  # The format version that the manifest was stored with.

    def dumps(self) -> str:
        """Serialize the manifest as ASCII text, which any format can store."""
        patch = {"outline": self.patch.headers, "steps": self.patch.steps, "episode": self.patch.episode}
        tree: dict[str, Any] = {
            "extras": self.provenance.to_tree(),
            "schema": self.schema.to_tree(),
            "splits": self.splits,
        }
        tree |= {
            "residue": patch,
            "metadata": self.metadata,
            "made_up": self.synthesized_keys,
            "placement": self.field_locations,
        }
        tree |= {"chunks": self.chunks} if self.chunks else {}
        json_bytes = typed_json.dumps(tree).encode()
        if len(json_bytes) > _MAX_BYTES:
            raise DataError(
                f"This format cannot store {len(json_bytes):,} bytes of the data natively, and its export manifest is "
                "limited to 1 GiB. Choose another format."
            )
        return base64.b64encode(zlib.compress(json_bytes, 1)).decode()

    @staticmethod
    def loads(text: str | bytes) -> "ExportManifest":
        try:
            tree = typed_json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_BYTES))
            patch = Patch(*(tree["residue"][key] for key in ("outline", "steps", "episode")))
            leading_fields = (
                Provenance.from_tree(tree["extras"]),
                Schema.from_tree(tree["schema"]),
                tree["splits"],
                patch,
            )
            return ExportManifest(
                *leading_fields,
                tree["metadata"],
                tree["made_up"],
                tree["placement"],
                tree.get("chunks", {}),
                tree["extras"]["format_version"],
            )
        except (ValueError, TypeError, KeyError, RecursionError, zlib.error) as error:
            raise DataError(
                f"its {MANIFEST_KEY} export manifest is corrupt ({type(error).__name__}: {error}). Export the "
                f"dataset again, or pass {format_options({'restore': False})} to read it without the manifest."
            ) from None
