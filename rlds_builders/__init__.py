"""Reinforcement-learning and robot data to RLDS and back."""

import importlib

import lazy_loader

# Each name in __init__.pyi is imported on first use, because importing TFDS takes longer than most commands run.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "EnvloggerBackend"]  # It requires the `envlogger` extra.


def __dir__() -> list[str]:
    """Return only the importable names, because `help` and tab completion import every listed name."""
    try:
        importlib.import_module("envlogger")
    except ImportError:
        return __all__
    return _names
