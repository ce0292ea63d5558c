"""Results of a pass over a source, stored in the user's cache directory until the source changes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from rlds_builders.formats.source import Source
from rlds_builders.storage import typed_json
from rlds_builders.storage.paths import get_cache_path
from rlds_builders.version import __version__


class ResultCache:
    """A cached dict of results for one source. The cache is optional, so a corrupt or read-only one is ignored."""

    def __init__(self, source: Source, namespace: str) -> None:
        self._path: Path | None = None
        if cache_key := source.compute_cache_key():
            self._path = get_cache_path(namespace, typed_json.dumps([__version__, cache_key]), ".json")

    def load_results(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return dict(typed_json.loads(self._path.read_bytes())) if self._path else {}
        return {}

    def save_results(self, results_by_key: dict[str, Any]) -> None:
        if self._path:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(typed_json.dumps(results_by_key))
