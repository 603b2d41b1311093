"""Loopback servers to download from: a site whose faults a test chooses, and a Hugging Face hub."""

import contextlib
import hashlib
import http.server
import re
import threading


class Site(http.server.ThreadingHTTPServer):
    """Serves `files`, by their paths. Any link whose query has `expired` gets `page` instead."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.bytes_sent = {}, [], 0
        self.page, self.page_headers = b"<html>This link has expired.</html>", {}
        self.takes_ranges = self.takes_if_range = self.gives_length = True
        self.validator = lambda content: {"ETag": f'"{hashlib.md5(content).hexdigest()}"'}
        self.cut_at = None  # A body is cut off at this position, and the site then answers 403.
        self.is_down = False
        self.before_reply = lambda request: None  # It may return a status, headers and a body.

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


class FileHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.requests.append(self)
        if answer := site.before_reply(self) or (site.is_down and (403, {})):
            self.reply(*answer)
        else:
            self.route(*self.path.partition("?")[::2])

    def route(self, path, query):
        site = self.server
        if "expired" in query:
            self.send_file(site.page, site.page_headers)
        elif path in site.files:
            self.send_file(site.files[path], site.validator(site.files[path]))
        else:
            self.reply(404, {})

    def send_file(self, content, headers):
        site, start, stop, status = self.server, 0, len(content), 200
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        is_current = self.headers["If-Range"] in (None, *headers.values())
        if asked and site.takes_ranges and (is_current or not site.takes_if_range):
            start, stop, status = int(asked[1]), min(int(asked[2] or stop) + 1, stop), 206
            if start >= len(content):
                self.reply(416, {"Content-Range": f"bytes */{len(content)}"})
                return
            headers = headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}
        if site.gives_length:
            headers = headers | {"Content-Length": stop - start}
        if site.cut_at and stop > site.cut_at and not asked[2]:
            stop, site.is_down = site.cut_at, True
        site.bytes_sent += stop - start
        self.reply(status, headers, content[start:stop])

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class HubHandler(FileHandler):
    """Answers as the hub does. The site has `commits`, which map to files, and a `main` commit.

    A Parquet file is a large file: it has a SHA-256, and is at a signed link on another host.
    """

    def do_HEAD(self):
        self.do_GET()

    def route(self, path, query):
        site = self.server
        if path in site.files:
            return super().route(path, query)
        repository, revision, name = re.fullmatch(r"/(.+)/resolve/(\w+)/(.+)", path).groups()
        commit = site.main if revision == "main" else revision
        if (content := site.commits.get(commit, {}).get(f"{repository}/{name}")) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        headers, digest = {"X-Repo-Commit": commit}, hashlib.sha256(content).hexdigest()
        if not name.endswith(".parquet"):
            return self.send_file(content, headers | {"ETag": f'"{digest[:40]}"'})
        site.storage.files.setdefault(f"/{digest}", content)
        headers |= {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(content)}
        return self.reply(302, headers | {"Location": f"{site.storage.url}/{digest}?sig=secret"})


@contextlib.contextmanager
def serving(handler=FileHandler):
    with Site(handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.005], daemon=True).start()
        yield site
        site.shutdown()
