"""FineWeb-Edu's download, with the real `huggingface_hub` and a hub on loopback."""

import hashlib
import importlib
import json
import os
import subprocess
import sys
import types

import pytest

from algoperf.data.prepare import links
from tests import support
from tests.data import raw_text
from tests.data.prepare import sites
from tests.support import command, contents, opened

pytestmark = pytest.mark.slow

FIRST, SECOND = "1" * 40, "2" * 40
TEXTS = "datasets/HuggingFaceFW/fineweb-edu/sample/10BT"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def hub(tmp_path, capsys, monkeypatch):
    """Serves the miniature at the commit FIRST, and other text at SECOND."""
    # The library reads HF_ENDPOINT when it is imported, and later tests need its usual one.
    importlib.import_module("huggingface_hub.constants")
    files = raw_text.parquet_files()
    tokenizer = {"openai-community/gpt2/tokenizer.json": raw_text.tokenizer()}
    sums = support.write(tmp_path / "sums", f"{sha256(raw_text.tokenizer())} tokenizer.json")
    with sites.serving(sites.HubHandler) as hub, sites.serving() as hub.storage:
        hub.main, hub.data, hub.waits = FIRST, tmp_path / "data", []
        hub.commits = {
            FIRST: {f"{TEXTS}/{name}": content for name, content in files.items()} | tokenizer,
            SECOND: {f"{TEXTS}/{name}": files["000_00000.parquet"] for name in files} | tokenizer,
        }
        hub.flags = ["data", "prepare", "--finewebedu", f"--data_dir={hub.data}"]
        hub.flags += [f"--checksums={sums}", "--num_decompression_threads=1"]
        hub.prepare = lambda *more, expect=0: command(capsys, *hub.flags, *more, expect=expect).err
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(links, "time", types.SimpleNamespace(sleep=hub.waits.append))
        yield hub


def index_of(folder):
    return json.loads((folder / "finewebedu/prepared/index.json").read_text())


def test_the_revision_is_recorded_and_is_no_part_of_the_identity(hub, texts):
    assert f"HuggingFaceFW/fineweb-edu is at revision {FIRST}" in hub.prepare()
    text, tokenizer = index_of(hub.data)["sources"]
    checksums = {name: sha256(content) for name, content in raw_text.parquet_files().items()}
    assert text == {
        "repository": "HuggingFaceFW/fineweb-edu",
        "revision": FIRST,
        "checksums": checksums,
    }
    assert (tokenizer["repository"], tokenizer["revision"]) == ("openai-community/gpt2", FIRST)
    assert "sources" not in index_of(texts)
    pinned, local = (opened("finewebedu_lm", folder) for folder in (hub.data, texts))
    assert (pinned.identity(), pinned.unofficial) == (local.identity(), local.unofficial)


@pytest.mark.parametrize("temp_dir", ["downloads", "."])
def test_an_interrupted_download_keeps_its_revision_when_main_moves(hub, texts, temp_dir):
    def move_and_fail(request):
        hub.main = SECOND if len(hub.requests) > 1 else FIRST
        if (hub.data / temp_dir / "002_00000.parquet").exists():
            hub.storage.cut_at = 2000

    hub.before_reply, flag = move_and_fail, f"--temp_dir={hub.data / temp_dir}"
    assert "secret" not in hub.prepare(flag, expect=2)
    assert (hub.data / temp_dir / "003_00000.parquet.part").stat().st_size == 2000
    hub.before_reply, hub.storage.cut_at, hub.storage.is_down = lambda _: None, None, False
    assert f"stays at revision {FIRST}" in hub.prepare(flag)
    assert "bytes=2000-" in [request.headers["Range"] for request in hub.storage.requests]
    assert index_of(hub.data)["sources"][0]["revision"] == FIRST
    assert index_of(hub.data)["splits"] == index_of(texts)["splits"]


def test_a_file_of_the_right_size_with_a_changed_byte_is_refused(hub):
    content = raw_text.parquet_files()["001_00000.parquet"]
    hub.storage.files[f"/{sha256(content)}"] = content[:900] + b"?" + content[901:]
    assert f"not {sha256(content)}" in hub.prepare(expect=2)
    assert set(contents(hub.data / "downloads")) == {
        "finewebedu.revision.json",
        "000_00000.parquet",
    }


def test_files_that_were_downloaded_unpinned_are_held_to_the_revision(hub):
    raw_text.write_files(hub.data / "downloads", dict([*raw_text.parquet_files().items()][:2]))
    hub.main = SECOND
    assert "001_00000.parquet has the checksum" in hub.prepare(expect=2)


def test_downloads_that_are_all_there_need_no_hub_and_claim_no_revision(hub):
    files = raw_text.parquet_files() | {"tokenizer.json": raw_text.tokenizer()}
    raw_text.write_files(hub.data / "downloads", files)
    hub.prepare()
    assert (hub.requests, "sources" in index_of(hub.data)) == ([], False)


def test_a_busy_hub_is_waited_for_and_a_web_page_is_no_hub(hub):
    answers = iter([(429, {"Retry-After": 7}), (200, {"Content-Type": "text/html"})])
    hub.before_reply = lambda _: next(answers)
    assert "names no revision" in hub.prepare(expect=2)
    assert (hub.waits, hub.data.exists()) == ([7], False)


@pytest.mark.parametrize(
    ("record", "words"),
    [("{", "is damaged"), ('{"format_version": 2}', "written by a newer algoperf")],
)
def test_a_bad_record_of_the_revision_is_named(hub, record, words):
    path = support.write(hub.data / "downloads/finewebedu.revision.json", record)
    assert f"{path} " in (printed := hub.prepare(expect=2))
    assert words in printed


def test_the_hub_gets_no_telemetry_only_it_gets_the_token_and_home_stays_empty(
    hub, tmp_path, new_interpreters
):
    (home := tmp_path / "home").mkdir()
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "XDG_"))}
    variables |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_secret", "HOME": home, "TMPDIR": home}
    subprocess.run([sys.executable, "-m", "algoperf", *hub.flags], env=variables, check=True)
    assert list(home.iterdir()) == []
    assert all("/resolve/" in request.path for request in hub.requests)
    assert not any("torch" in request.headers["User-Agent"] for request in hub.requests)
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hf_secret"}
    assert {request.headers["Authorization"] for request in hub.storage.requests} == {None}
    assert not any(b"secret" in content for content in contents(hub.data).values())
