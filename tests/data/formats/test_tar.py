"""Tests that each reader of archives refuses a header that lies, in little time and memory."""

import gzip
import io
import re
import tarfile
import tracemalloc
import zipfile

import pytest

from algoperf.data.datasets import cifar
from algoperf.data.prepare import archives, imagenet_tars, ogbg, wmt_text
from algoperf.errors import UsageError

NAME = "data_batch_1"


def header(size, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo(NAME)
    entry.size, entry.type = size, kind
    return entry.tobuf(tarfile.GNU_FORMAT)


def with_pax(**fields):
    entry = tarfile.TarInfo(NAME)
    entry.pax_headers = fields
    return entry.tobuf(tarfile.PAX_FORMAT)


HEADERS = {
    "a file of 4 GB": header(4 * 10**9),
    "a file of 2 GB": header(2 * 10**9),
    "a file beyond any offset": header(2**80),
    "a long name of 4 GB": header(4 * 10**9, tarfile.GNUTYPE_LONGNAME),
    "a pax header of 4 GB": header(4 * 10**9, tarfile.XHDTYPE),
    "a negative size": header(0) + header(-512),
    "a negative size by pax": with_pax(size="-1536"),
    "a sparse map of text": with_pax(**{"GNU.sparse.map": "a,b"}),
    "endless long names": header(0, tarfile.GNUTYPE_LONGNAME) * 2000,
}
READERS = {
    "speech and MRI": lambda path: list(archives.stream(path, re.compile(NAME), 2 << 30, int)),
    "WMT": lambda path: wmt_text._members(path, [NAME]),
    "ImageNet": imagenet_tars.v2_members,
    "CIFAR": lambda path: cifar.read_cifar(path.parent),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("lie", HEADERS)
def test_a_lying_tar_header_is_refused(tmp_path, lie, reader, compress):
    path = tmp_path / "cifar-10-python.tar.gz"
    path.write_bytes(compress(HEADERS[lie] + bytes(10240)))
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=re.escape(str(path))):
            READERS[reader](path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_no_byte_of_a_zip_archive_can_cause_a_traceback(tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("é/raw/graph-label.csv", "1,0\n")
    path, content = tmp_path / "pcba.zip", file.getvalue()
    for place in range(len(content)):
        for value in (b"\xff", b"\x01", b"\x0c", b"\x0e"):
            path.write_bytes(content[:place] + value + content[place + 1 :])
            with pytest.raises(UsageError, match=r"pcba\.zip"):
                list(ogbg.from_archive(path).convert(int))
