"""Downloads from loopback servers that expire links, change files, and ask for patience."""

import email.utils
import fcntl
import gzip
import hashlib
import os
import random
import shutil
import socket
import subprocess
import time
import types
import zlib

import pytest

from algoperf.cli import console
from algoperf.data.prepare import links, partial_file
from algoperf.data.prepare.download import File
from algoperf.errors import UsageError
from tests import support
from tests.data.prepare import sites
from tests.support import command, contents

NAME, SIZE, HALF = "knee_singlecoil_train.tar.xz", 200_000, 100_000
OLD, NEW = (random.Random(seed).randbytes(SIZE) for seed in (1, 2))
EDITED = OLD[:1000] + b"edited" + OLD[1006:]  # No sample covers these bytes.
HTML = b"<!DOCTYPE html>\n<title>Link expired</title>"


@pytest.fixture
def site():
    with sites.serving() as site:
        site.files[f"/{NAME}"] = OLD
        yield site


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Returns the seconds of each wait between two attempts, none of which takes any time."""
    seconds = []
    monkeypatch.setattr(links, "time", types.SimpleNamespace(sleep=seconds.append))
    console.set_up_logging()
    return seconds


@pytest.fixture
def get(site, tmp_path):
    """Downloads a personal link, and returns all that the folder then holds."""

    def run(address=f"/{NAME}?sig=secret", like=None, name=NAME, host=site.url):
        checksum = hashlib.sha256(like).hexdigest() if like else ""
        settings = {"checksum": checksum, "size": None, "must_match": True, "is_personal": True}
        File(path=tmp_path / name, url=host + address, **settings).get(lambda *_: lambda _: None)
        return contents(tmp_path)

    return run


@pytest.fixture
def interrupt(site, get, tmp_path):
    """Leaves half of a download, and returns all that the folder then holds."""

    def run(*address):
        site.cut_at = HALF
        with pytest.raises(UsageError, match="403 Forbidden"):
            get(*address)
        site.cut_at, site.is_down, site.bytes_sent = None, False, 0
        assert contents(tmp_path)[f"{NAME}.part"] == OLD[:HALF]
        return contents(tmp_path)

    return run


@pytest.mark.parametrize("like", [None, OLD], ids=["no checksum", "checksum"])
@pytest.mark.parametrize("takes_ranges", [True, False])
def test_an_expired_link_leaves_the_partial_file_and_a_new_link_continues_it(
    site, get, interrupt, tmp_path, like, takes_ranges
):
    before, site.takes_ranges = interrupt(), takes_ranges
    with pytest.raises(UsageError, match=r"the link may have expired.* Get a new link"):
        get(f"/{NAME}?expired", like)
    assert contents(tmp_path) == before
    site.takes_ranges = True
    assert get(f"/{NAME}?sig=new", like) == {NAME: OLD}
    assert site.bytes_sent < 1.1 * HALF
    assert site.requests[-1].headers["If-Range"] == site.validator(OLD)["ETag"]


@pytest.mark.parametrize("name", [NAME, "validation_labels.txt", "tokenizer.json"])
@pytest.mark.parametrize(
    ("page", "headers"),
    [
        (HTML, {"Content-Type": "application/octet-stream"}),
        (HTML + b" " * 2 * SIZE, {"Content-Type": "application/x-xz"}),
        (HTML.decode().encode("utf-16"), {}),
        (gzip.compress(HTML), {"Content-Encoding": "gzip"}),
        (zlib.compress(HTML), {"Content-Encoding": "deflate"}),
        (b'<?xml version="1.0"?><Error><Code>ExpiredToken</Code></Error>', {}),
        (b'{"error": "expired"}', {"Content-Type": "application/json"}),
        ("Der Link ist ungültig.".encode("latin-1"), {"Content-Type": "text/plain"}),
        (b"", {}),
    ],
    ids=["HTML", "long", "UTF-16", "gzip", "deflate", "XML", "JSON", "plain", "empty"],
)
def test_no_kind_of_page_is_saved_as_the_file(site, get, tmp_path, name, page, headers):
    site.page, site.page_headers, site.takes_ranges = page, headers, False
    with pytest.raises(UsageError, match="in place of the file"):
        get("/?expired", name=name)
    assert contents(tmp_path) == {}


def test_a_list_of_labels_in_utf_16_is_not_taken_for_a_page(site, get):
    site.files["/labels"] = labels = "n01440764\r\nn01443537\r\n".encode("utf-16")
    assert get("/labels", name="validation_labels.txt") == {"validation_labels.txt": labels}


def test_a_file_is_saved_as_it_is_whatever_its_headers_claim(site, get):
    site.files[f"/{NAME}"] = archive = gzip.compress(OLD)
    site.validator = lambda _: {"Content-Type": "text/html", "Content-Encoding": "gzip"}
    assert get() == {NAME: archive}


@pytest.mark.parametrize("good_replies", [1, 2, 3])
@pytest.mark.parametrize("page", [HTML, HTML * SIZE], ids=["short", "long"])
def test_a_link_may_expire_between_two_requests(site, get, interrupt, tmp_path, good_replies, page):
    def expire(request):
        if len(site.requests) > good_replies:
            request.path += "&expired"

    before = interrupt()
    site.requests, site.before_reply, site.page = [], expire, page
    with pytest.raises(UsageError, match="may have expired"):
        get()
    assert contents(tmp_path) == before


def test_a_link_on_another_server_continues_though_its_validator_differs(site, get, interrupt):
    interrupt()
    site.files["/other"], site.validator = OLD, lambda _: {"ETag": '"other"'}
    assert get("/other") == {NAME: OLD}
    assert site.bytes_sent < 1.2 * HALF


@pytest.mark.parametrize("like", [None, OLD], ids=["no checksum", "checksum"])
def test_continuing_on_samples_alone_is_warned_of(site, get, interrupt, capsys, like):
    site.validator = lambda _: {}
    interrupt()
    get(like=like)
    assert ("Only samples show" in capsys.readouterr().err) == (like is None)


def test_a_link_that_an_earlier_download_overrides_is_warned_of(site, tmp_path, capsys):
    earlier = support.write(tmp_path / "downloads" / NAME, "an earlier download")
    flags = [f"--fastmri_knee_singlecoil_{s}_url={site.url}/{NAME}" for s in ("train", "val")]
    flags += ["--fastmri", f"--data_dir={tmp_path}"]
    printed = command(capsys, "data", "prepare", *flags, expect=2).err
    assert f"{earlier} is already there, so your link is not used" in printed


def test_a_large_partial_file_is_not_given_up_for_a_smaller_file(
    site, get, interrupt, tmp_path, monkeypatch
):
    monkeypatch.setattr(partial_file, "_COSTLY_BYTES", HALF - 1)
    before, site.files["/val"] = interrupt(), NEW[:5000]
    with pytest.raises(UsageError, match="another file than the one whose first 100,000 bytes"):
        get("/val")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("fault", ["takes_ranges", "takes_if_range", None])
@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
@pytest.mark.parametrize("changed", [NEW, EDITED, OLD[:50_000]], ids=["new", "edited", "shorter"])
def test_a_file_that_has_changed_is_not_spliced(site, get, interrupt, changed, header, fault):
    site.validator = lambda content: {header: f"version {content == OLD}"}
    interrupt()
    site.files[f"/{NAME}"] = changed
    if fault:
        setattr(site, fault, False)
    assert get() == {NAME: changed}


@pytest.mark.parametrize("takes_if_range", [True, False])
def test_a_file_may_change_just_before_the_rest_is_asked_for(site, get, interrupt, takes_if_range):
    def change(request):
        if request.headers["If-Range"]:
            site.files[f"/{NAME}"] = NEW

    interrupt()
    site.before_reply, site.takes_if_range = change, takes_if_range
    assert get() == {NAME: NEW}


def test_a_checksum_settles_whether_a_new_validator_means_new_bytes(site, get, interrupt, tmp_path):
    interrupt()
    site.validator = lambda content: {"ETag": f'"touched {content == OLD}"'}
    assert get(like=OLD) == {NAME: OLD}
    assert site.bytes_sent < 1.2 * HALF
    (tmp_path / NAME).unlink()
    interrupt()
    site.files[f"/{NAME}"] = EDITED
    assert get(like=EDITED) == {NAME: EDITED}


@pytest.mark.parametrize(
    ("saved", "is_kept"),
    [
        (OLD[:HALF], True),
        (OLD[:3], True),
        (OLD, True),
        (OLD + b"too long", True),
        (NEW + b"too long", False),
        (NEW[:HALF], False),
        (OLD[:30_000] + NEW[30_000:60_000] + OLD[60_000:HALF], False),
        (HTML, False),
    ],
    ids=["half", "tiny", "whole", "long", "long other", "other", "other middle", "page"],
)
def test_a_partial_file_with_no_record_is_kept_only_if_it_matches(
    site, get, tmp_path, saved, is_kept
):
    (tmp_path / f"{NAME}.part").write_bytes(saved)
    assert get() == {NAME: OLD}
    if is_kept:
        assert site.bytes_sent < max(SIZE - len(saved), 0) + 0.15 * SIZE


@pytest.mark.parametrize("record", ["", "[]", '{"format_version": 1}'])
def test_a_damaged_record_costs_nothing(site, get, interrupt, tmp_path, record):
    interrupt()
    (tmp_path / f"{NAME}.part.json").write_text(record)
    assert get() == {NAME: OLD}
    assert site.bytes_sent < 1.2 * HALF


def test_416_for_a_range_that_should_exist_is_not_the_end(site, get, interrupt):
    interrupt()
    site.before_reply = lambda request: "=0-" not in request.headers["Range"] and (416, {})
    assert get() == {NAME: OLD}


@pytest.mark.parametrize("gives_length", [True, False])
def test_a_server_without_ranges_that_stops_early_shortens_nothing(
    site, get, interrupt, tmp_path, gives_length
):
    def cut_short(request):
        if len(site.requests) > 1:
            request.headers.replace_header("Range", "bytes=0-")
            site.cut_at = 5000

    before = interrupt()
    site.requests, site.before_reply = [], cut_short
    site.takes_ranges, site.gives_length = False, gives_length
    with pytest.raises(UsageError, match="403"):
        get()
    assert contents(tmp_path) == before


def test_lost_connections_are_retried_for_as_long_as_they_bring_bytes(site, get, waits):
    def cut_later(request):
        site.is_down = False
        if request.headers["Range"].endswith("-"):
            site.cut_at = (site.cut_at or 0) + SIZE // 20

    site.before_reply = cut_later
    assert get() == {NAME: OLD}
    assert len(waits) == 19


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("is_date", [False, True])
@pytest.mark.parametrize("good_replies", [0, 1])
def test_retry_after_is_obeyed_aloud(site, get, waits, capsys, status, is_date, good_replies):
    when = email.utils.formatdate(time.time() + 90, usegmt=True) if is_date else "90"
    answers = iter([None] * good_replies + [(status, {"Retry-After": when})] * 6)
    site.before_reply = lambda _: next(answers, None)
    assert get() == {NAME: OLD}
    assert waits == pytest.approx([90] * 6, abs=10)
    assert f"Waiting {waits[0]} s to try again, as the server asks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "retry_after", "requests", "words"),
    [
        (429, "601", 1, r"limit of 600 s \(Retry-After: 601\)"),
        (503, "Fri, 01 Jan 2500 00:00:00 GMT", 1, "limit of 600 s"),
        (429, "1", 11, "429 Too Many Requests"),
        (503, "soon", 5, "503 Service Unavailable"),
        (503, "Mon, 01 Jan 2001 00:00:00 GMT", 5, "503 Service Unavailable"),
        (403, "", 1, "403 Forbidden"),
    ],
)
def test_waiting_has_an_end(site, get, status, retry_after, requests, words):
    site.before_reply = lambda _: (status, {"Retry-After": retry_after})
    with pytest.raises(UsageError, match=words):
        get()
    assert len(site.requests) == requests


def test_the_record_holds_no_part_of_the_link(site, interrupt):
    site.files["/secret/file"] = OLD
    assert b"secret" not in interrupt("/secret/file?sig=secret")[f"{NAME}.part.json"]


@pytest.mark.parametrize(
    "address",
    ["/secret/file?sig=secret", "/?expired&secret", "/a?secret b", "/a?secret=ü", "/loop"],
)
def test_the_command_names_no_secret_and_refuses_before_any_download(
    site, address, tmp_path, capsys
):
    site.before_reply = lambda request: (
        "loop" in request.path and (302, {"Location": "loop?secret"})
    )
    flags = (
        f"--fastmri_knee_singlecoil_train_url={site.url}/{NAME}?sig=secret",
        f"--fastmri_knee_singlecoil_val_url={site.url}{address}",
    )
    flags += ("--fastmri", f"--data_dir={tmp_path}")
    printed = command(capsys, "data", "prepare", *flags, expect=2).err
    assert f"val.tar.xz cannot be downloaded from your link at {site.url}: " in printed
    assert ("secret" in printed, contents(tmp_path)) == (False, {})


def test_two_commands_do_not_write_one_partial_file(get, interrupt, tmp_path):
    before = interrupt()
    with (tmp_path / f"{NAME}.part").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(UsageError, match="Another command"):
            get()
    assert contents(tmp_path) == before


@pytest.fixture
def prepare_mnist(site, tmp_path, capsys):
    for prefix in ("train", "t10k"):
        support.write_idx(tmp_path / "site" / "mnist", prefix, 60)
    site.files = {f"/{name}": content for name, content in contents(tmp_path / "site").items()}
    flags = "data", "prepare", "--mnist", f"--data_dir={tmp_path / 'data'}", f"--mirror={site.url}"
    return lambda *more, expect=0: command(capsys, *flags, *more, expect=expect).err


def test_a_wrong_checksum_is_an_error_and_the_next_run_starts_afresh(site, prepare_mnist, tmp_path):
    content = site.files[name := "/mnist/train-images-idx3-ubyte.gz"]
    sums = support.write(tmp_path / "sums", f"{hashlib.sha256(content).hexdigest()}  {name[1:]}\n")
    site.files[name] = content[:-1] + b"?"
    assert "has the checksum" in prepare_mnist(f"--checksums={sums}", expect=2)
    assert contents(tmp_path / "data") == {}
    site.files[name] = content
    assert f"{name[7:]} is not the published" not in prepare_mnist(f"--checksums={sums}")


def test_a_file_of_the_published_size_must_have_the_published_checksum(prepare_mnist, tmp_path):
    prepare_mnist()
    (tmp_path / "data/MNIST/raw/t10k-labels-idx1-ubyte.gz").write_bytes(bytes(4542))
    assert "not f7ae60f92e" in prepare_mnist(expect=2)


def test_a_disk_that_is_too_small_is_reported_before_anything_is_written(
    site, prepare_mnist, tmp_path
):
    site.before_reply = lambda _: (206, {"Content-Range": f"bytes 0-511/{10**16}"}, OLD[:512])
    assert "GB free" in prepare_mnist(expect=2)
    assert not (tmp_path / "data").exists()


@pytest.fixture
def nginx(tmp_path_factory):
    """Returns the address of a real web server, and its folder. It logs each status and size."""
    support.need(program := shutil.which("nginx", path=f"{os.defpath}:/usr/sbin"), "nginx")
    root, port = tmp_path_factory.mktemp("nginx"), support.free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    settings = f"""
        daemon off; master_process off; pid pid; events {{}}
        http {{
            {" ".join(f"{kind}_temp_path temp;" for kind in kinds)}
            log_format sizes '$status $body_bytes_sent $http_if_range'; access_log log sizes;
            server {{
                listen 127.0.0.1:{port}; root .;
                if ($arg_expired) {{ rewrite ^ /expired.html break; }}
            }}
        }}"""
    (root / "expired.html").write_bytes(HTML)
    (root / NAME).write_bytes(OLD)
    flags = "-p", root, "-e", root / "errors", "-c", support.write(root / "conf", settings)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, *flags]) as server:
        try:
            support.wait_until(is_listening)
            yield f"http://127.0.0.1:{port}", root
        finally:
            server.terminate()


@pytest.mark.full
@pytest.mark.parametrize("event", ["nothing", "expires", "changes", "changes late", "shrinks late"])
def test_nginx_continues_only_the_same_file(nginx, get, tmp_path, monkeypatch, event):
    (host, root), usual_blocks, usual_open = nginx, links.Reply.blocks, links.Link.open
    expected = {"changes": EDITED, "changes late": NEW, "shrinks late": NEW[:5000]}.get(event, OLD)

    def publish():
        (root / NAME).write_bytes(expected)
        os.utime(root / NAME, (1e9, 1e9))

    def half_of(reply):
        yield b"".join(usual_blocks(reply))[:HALF]
        raise KeyboardInterrupt

    def open_after_change(link, start, stop=None, if_range=""):
        if if_range:
            publish()
        # Without If-Range, a range that is past the end gets 416.
        return usual_open(link, start, stop, "" if event == "shrinks late" else if_range)

    with monkeypatch.context() as patch:
        patch.setattr(links.Reply, "blocks", half_of)
        with pytest.raises(KeyboardInterrupt):
            get(host=host)
    if event == "expires":
        before = contents(tmp_path)
        with pytest.raises(UsageError, match="may have expired"):
            get(f"/{NAME}?expired=1", host=host)
        assert contents(tmp_path) == before
    elif event == "changes":
        publish()
    elif event != "nothing":
        monkeypatch.setattr(links.Link, "open", open_after_change)
    assert get(host=host) == {NAME: expected}
    replies = {"changes": f"206 {SIZE} -", "changes late": "200 ", "shrinks late": "416 "}
    reply = replies.get(event, f"206 {HALF} \\x22")
    support.wait_until(lambda: f"\n{reply}" in (root / "log").read_text(), 5)
