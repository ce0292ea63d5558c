"""Settings for parallel passes over a dataset: worker processes, executors and progress bars."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from rlds_builders.building.process_pool import map_in_processes
from rlds_builders.errors import UsageError
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.threads import count_usable_cores

T = TypeVar("T")

MIN_PARALLEL_BYTES = 8 << 20

# Called with `(function, items, description)`. Yields `(index, function(items[index]))` in any order.
Executor = Callable[[Callable[[Any], Any], Sequence[Any], str], Generator[tuple[int, Any], None, None]]

# If set, this callback replaces the terminal's progress bar. Its arguments are `(description, completed_count,
# item_count)`.
progress_callback: ContextVar[Callable[[str, int, int | None], None] | None] = ContextVar("progress", default=None)


@dataclass(frozen=True)
class Execution:
    """The worker count and the executor that a command uses."""

    workers: int | None = None  # None means one per core, or one for a job of at most `MIN_PARALLEL_BYTES`.
    executor: Executor | None = None  # Runs the write tasks in place of the local process pool.

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"{format_flag_name('workers')} must be at least 1, not {self.workers}.")

    def choose_worker_count(self, total_bytes: float) -> int:
        return self.workers or (count_usable_cores() if total_bytes > MIN_PARALLEL_BYTES else 1)

    def map(
        self, function: Callable[[Any], T], items: Sequence[Any], total_bytes: float, description: str = ""
    ) -> Generator[T, None, None]:
        """Yield `function(item)` for each of `items`, in order. `total_bytes` determines the worker count.

        If `description` is not empty, a terminal shows a progress bar.
        """
        with closing(map_in_processes(function, items, self.choose_worker_count(total_bytes))) as item_results:
            yield from track_progress(item_results, description, len(items))


def track_progress(items: Iterable[T], description: str, item_count: int | None = None) -> Iterator[T]:
    """Yield `items`, and report progress to `progress_callback` or a terminal unless `description` is empty."""
    if description and (report_progress := progress_callback.get()):
        report_progress(description, 0, item_count)
        for completed_count, item in enumerate(items, 1):
            report_progress(description, completed_count, item_count)
            yield item
        return
    if not description or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    # Disable the refresh thread and stream redirection, because workers are forked while the bar is displayed.
    fork_safe_options: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(console=Console(stderr=True), transient=True, **fork_safe_options) as progress:
        task_id = progress.add_task(description, total=item_count)
        progress.refresh()
        for item in items:
            progress.update(task_id, advance=1, refresh=True)
            yield item


DEFAULT_EXECUTION = Execution()
SERIAL_EXECUTION = Execution(workers=1)
