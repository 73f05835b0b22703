"""A folder, served on 127.0.0.1 as the Hugging Face hub would, and a client that reaches nothing else."""

import hashlib
import json
import re
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0" * 20


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        self.root = root
        self.downloaded = set()
        self.outages = {}  # by file name: the statuses of its next requests; 0 drops the connection
        super().__init__(("127.0.0.1", 0), _Handler)

    def server_bind(self):
        self.socket.bind(self.server_address)  # without the look-up of the host's name

    @property
    def url(self):
        return f"http://127.0.0.1:{self.socket.getsockname()[1]}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = r"(/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?"
        api, name, action, inner = re.fullmatch(route, unquote(urlsplit(self.path).path)).groups()
        repo = self.server.root / name
        path = repo / (inner or "")
        outage = self.server.outages.get(path.name) if self.command == "GET" else None
        if outage and (status := outage.pop(0)) != 200:
            if status:
                self.reply(status, b"")
        elif not path.exists():
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound" if repo.exists() else "RepoNotFound"})
        elif not api:
            self.send_file(path)
        elif action == "tree":
            self.send_entries(
                repo, path.rglob("*") if "recursive=true" in self.path.lower() else path.iterdir()
            )
        elif action == "paths-info":
            self.send_entries(repo, [p for p in repo.rglob("*") if p.name in unquote(request.decode())])
        else:
            self.reply(200, json.dumps({"id": name, "sha": COMMIT}).encode())

    do_HEAD = do_POST = do_GET

    def send_entries(self, repo, paths):
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": path.relative_to(repo).as_posix(),
                "size": path.stat().st_size,
                "oid": COMMIT,
            }
            for path in sorted(paths)
        ]
        self.reply(200, json.dumps(entries).encode())

    def send_file(self, path):
        content = path.read_bytes()
        if self.command == "GET":
            self.server.downloaded.add(path.name)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.reply(206, content[int(wanted[1]) : int(wanted[2]) + 1])
        else:
            self.reply(200, content, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise socket.gaierror(f"{arguments[0]} is not the mock hub")


def main():
    """Prepare each config in the JSON argument. The hub's address is read on import, hence a process."""
    sys.addaudithook(_only_loopback)
    import datasets

    from hydralm.common.errors import UserError
    from hydralm.data import DataConfig, prepare
    from tests.data.support import VOCAB_SIZE, stored_texts

    time.sleep = lambda _, sleep=time.sleep: sleep(0)
    # These two would call other hosts than the hub.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    for settings in json.loads(sys.argv[1]):
        try:
            corpus = prepare(DataConfig(**settings), VOCAB_SIZE)
            print(json.dumps({"texts": stored_texts(corpus), "tokenizer": corpus.tokenizer.fingerprint}))
        except UserError as error:
            print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main()
