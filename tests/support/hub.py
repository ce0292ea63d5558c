"""A fake Hugging Face Hub on loopback, with one dataset repository, for tests with the real client."""

import base64
import hashlib
import importlib
import itertools
import json
import os
import posixpath
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

REPOSITORY = "team/repo"
TOKEN = "hf_testing"


@dataclass
class FakeHubCommit:
    message: str
    added: list[str]
    removed: list[str]
    files: dict[str, bytes]  # The tree after the commit.


@dataclass
class FakeHub:
    url: str = f"hf://datasets/{REPOSITORY}"
    files: dict[str, bytes] = field(default_factory=lambda: {".gitattributes": b"*.bin filter=lfs -text\n"})
    commits: list[FakeHubCommit] = field(default_factory=list)
    branches: dict[str, dict[str, bytes]] = field(default_factory=dict)  # The files of each branch other than main.
    tags: dict[str, str] = field(default_factory=dict)  # The commit id of each tag.
    check_request: Callable[[str], None] = lambda path: None  # May raise `HubRequestError` to inject a failure.
    read_only: bool = False
    uploads: dict[str, bytes] = field(default_factory=dict)  # LFS objects, by SHA-256.

    def resolve_revision(self, revision):
        return revision if len(revision) == 40 else self.tags.get(revision, self.get_head())

    def get_head(self):
        return f"{len(self.commits):040x}"


class HubRequestError(Exception):
    """An error response. Its arguments are the HTTP status, the Hub's error code and the message."""


def is_lfs(content):
    return b"\0" in content[:512]


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def compute_blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def build_tree_entries(files):
    """Return the Hub's API entry for each of `files` and for each of their directories, by path."""
    last_commit = {"lastCommit": {"id": "0" * 40, "title": "Upload", "date": "2025-01-01T00:00:00.000Z"}}
    entries_by_path = {}
    for name, content in sorted(files.items()):
        for directory in map(str, PurePosixPath(name).parents[:-1]):
            entries_by_path[directory] = {
                "type": "directory",
                "path": directory,
                "oid": "0" * 40,
                "size": 0,
                **last_commit,
            }
        entries_by_path[name] = {
            "type": "file",
            "path": name,
            "oid": compute_blob_id(content),
            "size": len(content),
            **last_commit,
        }
        if is_lfs(content):
            entries_by_path[name]["lfs"] = {"oid": compute_sha256(content), "size": len(content), "pointerSize": 130}
    return entries_by_path


class HubRequestHandler(BaseHTTPRequestHandler):
    def dispatch_request(self):
        self.hub, self.address = self.server.hub, f"http://127.0.0.1:{self.server.server_port}"
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            self.hub.check_request(unquote(urlsplit(self.path).path))
            self.dispatch_route(urlsplit(self.path).path)
        except HubRequestError as error:
            status, code, message = error.args
            self.send_content({"error": message}, status, {"X-Error-Code": code, "X-Error-Message": message})

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = dispatch_request

    def dispatch_route(self, path):
        api_prefix = f"/api/datasets/{REPOSITORY}"
        routes = {
            f"{api_prefix}(?:/revision/([^/]+))?": self.describe_repository,
            f"{api_prefix}/refs": self.list_references,
            f"{api_prefix}/tag/([^/]+)": self.delete_tag if self.command == "DELETE" else self.create_tag,
            f"{api_prefix}/tree/([^/]+)/?(.*)": self.list_tree,
            f"{api_prefix}/paths-info/([^/]+)": self.describe_paths,
            f"{api_prefix}/preupload/([^/]+)": self.choose_upload_modes,
            f"{api_prefix}/commit/([^/]+)": self.create_commit,
            f"/datasets/{REPOSITORY}/resolve/([^/]+)/(.+)": self.download_file,
            f"/datasets/{REPOSITORY}.git/info/lfs/objects/batch": self.create_upload_actions,
            "/uploads": self.upload_object,
            "/api/validate-yaml": lambda: self.send_content({}),
        }
        for pattern, method in routes.items():
            if match := re.fullmatch(pattern, path):
                return method(*map(unquote, match.groups("main")))
        raise HubRequestError(404, "RepoNotFound", "Repository not found")

    def send_content(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

    def get_revision_files(self, revision):
        if re.fullmatch(r"[0-9a-f]{40}", commit_id := self.hub.tags.get(revision, revision)):
            return self.hub.commits[int(commit_id, 16) - 1].files
        if revision != "main" and revision not in self.hub.branches:
            raise HubRequestError(404, "RevisionNotFound", "Invalid rev id")
        return self.hub.branches.get(revision, self.hub.files)

    def require_writer(self):
        if self.hub.read_only or self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise HubRequestError(403, "Forbidden", "You have read access but not the required permissions")

    def describe_repository(self, revision):
        siblings = [{"rfilename": name} for name in self.get_revision_files(revision)]
        commit_id = self.hub.resolve_revision(revision)
        self.send_content({"id": REPOSITORY, "sha": commit_id, "private": False, "siblings": siblings})

    def list_references(self):
        branches = dict.fromkeys(["main", *self.hub.branches], self.hub.get_head())
        references = {
            kind: [{"name": name, "ref": name, "targetCommit": commit_id} for name, commit_id in targets.items()]
            for kind, targets in {"branches": branches, "tags": self.hub.tags, "converts": {}}.items()
        }
        self.send_content(references)

    def create_tag(self, revision):
        self.require_writer()
        if (tag := json.loads(self.body)["tag"]) in self.hub.tags:
            raise HubRequestError(409, "Conflict", "Tag reference exists already")
        self.hub.tags[tag] = self.hub.resolve_revision(revision)
        self.send_content({})

    def delete_tag(self, tag):
        self.require_writer()
        if self.hub.tags.pop(tag, None) is None:
            raise HubRequestError(404, "RevisionNotFound", "Invalid rev id")
        self.send_content({})

    def list_tree(self, revision, directory):
        entries_by_path = build_tree_entries(self.get_revision_files(revision))
        if directory and entries_by_path.get(directory, {}).get("type") != "directory":
            raise HubRequestError(404, "EntryNotFound", "The directory does not exist")
        if "recursive=true" in self.path.lower():
            self.send_content(
                [entry for name, entry in entries_by_path.items() if name.startswith(posixpath.join(directory, ""))]
            )
        else:
            self.send_content(
                [entry for name, entry in entries_by_path.items() if posixpath.dirname(name) == directory]
            )

    def describe_paths(self, revision):
        entries_by_path = build_tree_entries(self.get_revision_files(revision))
        self.send_content(
            [entries_by_path[name] for name in parse_qs(self.body.decode())["paths"] if name in entries_by_path]
        )

    def download_file(self, revision, name):
        if (content := self.get_revision_files(revision).get(name)) is None:
            raise HubRequestError(404, "EntryNotFound", "Entry not found")
        if not (range_match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            commit_id = self.hub.resolve_revision(revision)
            return self.send_content(
                content, headers={"ETag": f'"{compute_blob_id(content)}"', "X-Repo-Commit": commit_id}
            )
        start_offset, last_offset = int(range_match[1]), min(int(range_match[2] or len(content)), len(content) - 1)
        if start_offset > last_offset:
            raise HubRequestError(416, "InvalidRange", "Range not satisfiable")
        return self.send_content(
            content[start_offset : last_offset + 1],
            206,
            {"Content-Range": f"bytes {start_offset}-{last_offset}/{len(content)}"},
        )

    def choose_upload_modes(self, revision):
        self.require_writer()
        files, request = self.get_revision_files(revision), json.loads(self.body)
        ignore_patterns = (request.get("gitIgnore") or files.get(".gitignore", b"").decode()).splitlines()
        responses = []
        for file in request["files"]:
            name, uses_lfs = file["path"], is_lfs(base64.b64decode(file["sample"]))
            response = {"path": name, "uploadMode": "lfs" if uses_lfs else "regular"}
            response["shouldIgnore"] = any(fnmatch(name, pattern) for pattern in ignore_patterns)
            if name in files:
                response["oid"] = (compute_sha256 if uses_lfs else compute_blob_id)(files[name])
            responses.append(response)
        self.send_content({"files": responses})

    def create_upload_actions(self):
        self.require_writer()
        upload_action = {"actions": {"upload": {"href": f"{self.address}/uploads"}}}
        lfs_objects = json.loads(self.body)["objects"]
        self.send_content(
            {
                "objects": [
                    lfs_object if lfs_object["oid"] in self.hub.uploads else lfs_object | upload_action
                    for lfs_object in lfs_objects
                ]
            }
        )

    def upload_object(self):
        self.hub.uploads[compute_sha256(self.body)] = self.body
        self.send_content(b"")

    def create_commit(self, revision):
        self.require_writer()
        files = self.get_revision_files(revision)
        header, *operations = map(json.loads, self.body.splitlines())
        if revision in self.hub.tags:
            raise HubRequestError(400, "BadRequest", "Cannot commit to a tag")
        if header["value"].get("parentCommit", self.hub.get_head()) != self.hub.get_head():
            raise HubRequestError(412, "PreconditionFailed", "A commit has happened since")
        added_files, removed_names = {}, []
        for operation_type, value in ((operation["key"], operation["value"]) for operation in operations):
            name = value["path"]
            if operation_type == "file":
                added_files[name] = base64.b64decode(value["content"])
            elif operation_type == "lfsFile":
                added_files[name] = self.hub.uploads[value["oid"]]
            elif operation_type == "deletedFolder":
                removed_names += [file_name for file_name in files if file_name.startswith(posixpath.join(name, ""))]
            elif name in files:
                removed_names.append(name)
            else:
                raise HubRequestError(404, "EntryNotFound", "A file with this name doesn't exist")
        for name in removed_names:
            del files[name]
        files.update(added_files)
        self.hub.commits.append(
            FakeHubCommit(header["value"]["summary"], list(added_files), removed_names, dict(files))
        )
        oid = self.hub.get_head()
        self.send_content({"commitUrl": f"{self.address}/datasets/{REPOSITORY}/commit/{oid}", "commitOid": oid})


@pytest.fixture
def hub(tmp_path_factory):
    """A new fake repository. In this process and its children, `hf://` connects only to its server."""
    from huggingface_hub import HfFileSystem, constants, file_download

    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server, pytest.MonkeyPatch.context() as patch:
        server.hub = FakeHub()
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "FSSPEC_HF", "TRANSFORMERS_"))]:
            patch.delenv(name)
        address = f"http://127.0.0.1:{server.server_port}"
        variables = {
            "HF_ENDPOINT": address,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "http_proxy": address,  # Requests for any other host also go to this server, and fail.
            "https_proxy": address,
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        importlib.reload(constants)  # `constants` reads the environment on import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE  # Older clients keep a copy of this template.
        patch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.hub
        server.shutdown()
    HfFileSystem.clear_instance_cache()


def read_files(directory):
    """Return the content of each file below `directory`, by name, in the form of `FakeHub.files`."""
    files = (file for file in directory.rglob("*") if file.is_file())
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def fail_requests(hub, path_part, status=503, success_count=0, failure_count=float("inf")):
    """Fail `failure_count` requests to `hub` whose path contains `path_part`, after `success_count` successes."""
    request_indices = itertools.count()

    def check_request(path):
        if path_part in path and success_count <= next(request_indices) < success_count + failure_count:
            raise HubRequestError(status, "Injected", "Injected failure")

    hub.check_request = check_request
