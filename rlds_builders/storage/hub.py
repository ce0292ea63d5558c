"""Multi-file commits to the Hugging Face Hub. fsspec would create one commit per file."""

import posixpath
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from rlds_builders.errors import UsageError
from rlds_builders.storage.fsspec_lookups import get_http_status
from rlds_builders.storage.paths import is_local

DEFAULT_BRANCH = "main"

_HTTP_TOO_MANY_REQUESTS = 429
_RETRY_INTERVAL_SECONDS = 120
_RETRY_TIMEOUT_SECONDS = 3900  # The commit quota is per hour.


def is_hub_repository(path: Path) -> bool:
    """Return whether `path` is in a Hub repository. Hub buckets are plain object stores without commits."""
    url: Any = path
    return not is_local(path) and url.protocol == "hf" and not url.path.startswith("buckets/")


class HubWriter:
    """A writer that commits files to one directory of a Hub repository.

    A commit fails unless its parent is this writer's previous commit.
    """

    def __init__(self, directory: Path) -> None:
        from huggingface_hub import HfApi

        url: Any = directory
        location = url.fs.resolve_path(url.path)
        self.branch: str = location.revision
        self._url, self._prefix = url, location.path_in_repo
        self._repository = {"repo_id": location.repo_id, "repo_type": location.repo_type}
        self._api: Any = HfApi(endpoint=url.fs.endpoint, token=url.fs.token)
        self._additions: dict[str, Any] = {}  # By name, the files that are uploaded but not yet committed.
        self._last_commit: str | None = None

    def upload_files(self, files: Mapping[str, Path | bytes]) -> None:
        """Upload the content of the large files among `files`. They are not visible until `commit_files` adds them."""
        from huggingface_hub import CommitOperationAdd

        additions = {name: CommitOperationAdd(self._get_path(name), content) for name, content in files.items()}
        if additions:
            self._call_api(
                self._api.preupload_lfs_files,
                additions=list(additions.values()),
                revision=self.branch,
                gitignore_content="# nothing",  # Otherwise files that match the repository's .gitignore are dropped.
                free_memory=False,
            )
        self._additions |= additions

    def get_inline_size(self, name: str) -> int:
        """Return the bytes that the uploaded file `name` adds to the commit request: 0 for a large file."""
        addition = self._additions[name]
        return 0 if getattr(addition, "_upload_mode", None) in ("lfs", "xet") else int(addition.upload_info.size)

    def commit_files(self, added_files: Mapping[str, Path | bytes], removed_names: Collection[str]) -> None:
        """Add `added_files` and delete `removed_names` in one commit, by exact name. A name in both is replaced."""
        from huggingface_hub import CommitOperationDelete

        self.upload_files({name: content for name, content in added_files.items() if name not in self._additions})
        deleted_names = sorted(set(removed_names) - added_files.keys())
        deletions = [CommitOperationDelete(self._get_path(name), is_folder=False) for name in deleted_names]
        for name in deleted_names:  # The client would skip a later addition that equals the deleted file.
            self._additions.pop(name, None)
        try:
            self._last_commit = self._call_api(
                self._api.create_commit,
                operations=[*deletions, *map(self._additions.pop, added_files)],
                commit_message=f"Upload {self._prefix or 'the dataset'} with rlds-builders",
                revision=self.branch,
                parent_commit=self._last_commit,
            ).oid
        finally:
            self._url.fs.invalidate_cache()

    def require_no_branch(self, tag: str) -> None:
        if any(branch.name == tag for branch in self._call_api(self._api.list_repo_refs).branches):
            raise UsageError(
                f"{self._url}: the repository has a branch {tag!r}, which readers would load instead of this commit. "
                f"Delete that branch, or write to it by adding @{tag} to the repository's name."
            )

    def move_tag(self, tag: str) -> None:
        """Point `tag` at the last commit of this writer, or at the branch's head if it has made none."""
        commit_id = self._last_commit or self._call_api(self._api.repo_info, revision=self.branch).sha
        if self._get_tag_target(tag) != commit_id:
            self.delete_tag(tag)
            self._call_api(self._api.create_tag, tag=tag, revision=commit_id)

    def delete_tag(self, tag: str) -> None:
        if self._get_tag_target(tag):
            self._call_api(self._api.delete_tag, tag=tag)
        self._url.fs.invalidate_cache()

    def _get_tag_target(self, tag: str) -> str | None:
        tags = self._call_api(self._api.list_repo_refs).tags
        return next((reference.target_commit for reference in tags if reference.name == tag), None)

    def _get_path(self, name: str) -> str:
        return posixpath.join(self._prefix, name)

    def _call_api(self, method: Callable[..., Any], **arguments: Any) -> Any:
        """Call `method` for this repository, and retry while the Hub responds with status 429."""
        for attempt_index in range(_RETRY_TIMEOUT_SECONDS // _RETRY_INTERVAL_SECONDS):
            try:
                return method(**self._repository, **arguments)
            except OSError as error:
                if get_http_status(error) != _HTTP_TOO_MANY_REQUESTS:
                    raise
            if not attempt_index:
                message = f"{self._url}: the Hub's rate limit is reached (status 429). Retrying for up to an hour."
                warnings.warn(message, stacklevel=2)
            time.sleep(_RETRY_INTERVAL_SECONDS)
        return method(**self._repository, **arguments)
