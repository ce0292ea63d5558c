"""Managing `sys.path` so that a user's Python file can import the modules in its directory."""

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_added_directories: list[str] = []


@contextmanager
def allow_imports_from(directory: Path) -> Iterator[None]:
    """Put `directory` first on `sys.path` until the context exits, as Python does for a script.

    Afterward, `directory` remains at the end of `sys.path`, so deferred imports work and cannot shadow installed
    packages.
    """
    path_entry = str(directory.absolute())
    importlib.invalidate_caches()
    _evict_conflicting_modules(path_entry)
    if path_entry in _added_directories or path_entry not in sys.path:
        _added_directories[:] = dict.fromkeys([path_entry, *_added_directories])
        sys.path[:] = [*(path for path in sys.path if path not in _added_directories), *_added_directories]
    sys.path.insert(0, path_entry)
    try:
        yield
    finally:
        if path_entry in sys.path:
            sys.path.remove(path_entry)


def _evict_conflicting_modules(directory: str) -> None:
    """Unload each module from another of `_added_directories` whose name also exists in `directory`."""
    other_directories = [
        Path(added_directory) for added_directory in _added_directories if added_directory != directory
    ]
    for module_info in pkgutil.iter_modules([directory] if other_directories else []):
        module_name = module_info.name
        if module_file := getattr(sys.modules.get(module_name), "__file__", None):
            import_root = Path(module_file).parents[1 if Path(module_file).stem == "__init__" else 0]
            if import_root in other_directories:
                for loaded_name in [key for key in sys.modules if key.partition(".")[0] == module_name]:
                    del sys.modules[loaded_name]
