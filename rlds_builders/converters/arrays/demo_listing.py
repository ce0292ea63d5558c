"""The list of a dataset's demos, with episode numbers that do not change when unreadable demos are skipped."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rlds_builders.building.skip_policy import separate_failures
from rlds_builders.converters.arrays.demo_scan import DemoScan
from rlds_builders.converters.arrays.demo_trees import DemoLocation
from rlds_builders.errors import DataError


class DemoListing:
    """The demos of `files`, in order.

    A file that is not in `locations_by_file` was skipped, and counts as one episode in the numbering.
    """

    def __init__(
        self,
        path: Path,
        files: Iterable[Path],
        locations_by_file: Mapping[Path, Sequence[DemoLocation]],
        skip_reasons: Sequence[str],
        skip_bad: bool,
    ) -> None:
        self.path, self.skip_reasons, self._skip_bad = path, list(skip_reasons), skip_bad
        self._entries = [location for file in files for location in locations_by_file.get(file, [None])]

    @property
    def locations(self) -> list[DemoLocation]:
        return [location for location in self._entries if location]

    def remove_failures(self, scan_results: Sequence[DemoScan | DataError]) -> list[DemoScan]:
        """Return the scans in `scan_results`.

        Raise the first error, or with `skip_bad`, add each error to `skip_reasons`.
        """
        scans, failures = separate_failures(scan_results, self._skip_bad, "episodes")
        self.skip_reasons += failures
        if not scans:
            raise DataError(" ".join([f"{self.path}: no episode can be read; expected at least one.", *failures[:1]]))
        return scans

    def find_skipped_numbers(self, scans: Sequence[DemoScan]) -> tuple[int, ...]:
        """Return the episode numbers of the demos and files that have no scan in `scans`."""
        ids = {scan.location.id for scan in scans}
        return tuple(
            episode_number for episode_number, entry in enumerate(self._entries) if not entry or entry.id not in ids
        )
