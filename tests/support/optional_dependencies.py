"""A script prefix that hides the optional dependencies from a subprocess."""

WITHOUT_EXTRAS = """
import sys
from importlib.machinery import PathFinder
EXTRAS = "tensorflow torch gymnasium apache_beam dask s3fs gcsfs huggingface_hub zarr rlds envlogger minari pandas"
class WithoutExtras(PathFinder):
    def find_spec(name, *arguments):
        if name not in EXTRAS.split():
            return PathFinder.find_spec(name, *arguments)
sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutExtras
"""
