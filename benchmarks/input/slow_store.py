"""Serves a folder as the GCS bucket `data` on this machine, and delays each reply.

Run it with `python -m benchmarks.input.slow_store FOLDER LATENCY_SEC`; it prints its port. The
usual emulators are too slow to show a client's speed. This server knows only listings and ranged
reads.
"""

import asyncio
import json
import re
import sys
import urllib.parse
from pathlib import Path

ROOT, LATENCY_SEC = Path(sys.argv[1]), float(sys.argv[2])


def _object_metadata(path: Path) -> dict[str, object]:
    name, size = str(path.relative_to(ROOT)), path.stat().st_size
    return {
        "kind": "storage#object",
        "bucket": "data",
        "name": name,
        "size": size,
        "generation": "1",
    }


def _metadata(name: str, query: str) -> tuple[int, object]:
    """Returns the HTTP status and the JSON for one object, or for a listing if `name` is empty."""
    if name:
        return (200, _object_metadata(ROOT / name)) if (ROOT / name).is_file() else (404, {})
    prefix = urllib.parse.parse_qs(query).get("prefix", [""])[0]
    inside = sorted((ROOT / prefix).iterdir()) if (ROOT / prefix).is_dir() else []
    folders = [f"{path.relative_to(ROOT)}/" for path in inside if path.is_dir()]
    return 200, {
        "kind": "storage#objects",
        "prefixes": folders,
        "items": [_object_metadata(path) for path in inside if path.is_file()],
    }


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            await asyncio.sleep(LATENCY_SEC)
            url = urllib.parse.urlsplit(head.split()[1])
            name = urllib.parse.unquote(url.path.partition("/b/data/o")[2]).strip("/")
            if extent := re.search(r"(?i)range: bytes=(\d+)-(\d+)", head):
                with (ROOT / name).open("rb") as file:
                    file.seek(int(extent[1]))
                    status, body = 206, file.read(int(extent[2]) + 1 - int(extent[1]))
            else:
                status, content = _metadata(name, url.query)
                body = json.dumps(content).encode()
            writer.write(
                b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
                % (status, len(body))
            )
            writer.write(body)
            await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def _main() -> None:
    server = await asyncio.start_server(_serve, "127.0.0.1", 0, backlog=512)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(_main())
