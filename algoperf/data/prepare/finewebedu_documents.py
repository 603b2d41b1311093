"""Finds FineWeb-Edu's raw files, and tokenises their documents."""

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from algoperf.data.datasets.finewebedu import END_OF_TEXT, VOCAB_SIZE
from algoperf.data.formats import ragged
from algoperf.data.prepare.common import Advance, published_files
from algoperf.data.prepare.tables import NewPart, Unit
from algoperf.errors import UsageError, import_optional
from algoperf.storage.paths import names_in

TOKENIZER_FILE = "tokenizer.json"

_Chunk: TypeAlias = tuple[np.ndarray, np.ndarray]  # The lengths of some documents, and their ids.

_SUBFOLDERS = (".", "sample/10BT", "fwedu_10B_tokenized", "fineweb_edu_10B/fwedu_10B_tokenized")
_ARROW = re.compile(r"data-\d{5}-of-(\d{5})\.arrow")
_TEXT = re.compile(r"\d{3}_\d{5}\.parquet|documents.*\.(parquet|txt)")
_END = "<|endoftext|>"
_DOCUMENTS_AT_ONCE = 1000
_TOKENS_PER_PART = 1 << 26


def find(folder: Path, tokenizer: Path) -> list[Unit]:
    """Returns a unit of work for each raw file: Parquet, text, or the reference's Arrow files."""
    for subfolder in (folder / name for name in _SUBFOLDERS):
        names = names_in(subfolder)
        if texts := [subfolder / name for name in names if _TEXT.fullmatch(name)]:
            return from_texts(texts, tokenizer)
        # Hugging Face's `datasets` names all files like this, so the folder's name must fit too.
        matches = list(filter(None, map(_ARROW.fullmatch, names)))
        if matches and subfolder.name == "fwedu_10B_tokenized":
            count = int(matches[0][1])
            paths = [subfolder / f"data-{n:05}-of-{count:05}.arrow" for n in range(count)]
            for path in paths:
                if path.name not in names:
                    raise UsageError(f"{subfolder} lacks {path.name}. Restore it.")
            return [_unit(n, [path], _read_ids) for n, path in enumerate(paths)]
    return []


def from_texts(paths: Sequence[Path], tokenizer: Path) -> list[Unit]:
    """Returns a unit of work that tokenises each Parquet or text file."""
    encoder = functools.cache(_encoder)

    def tokenised(path: Path, tokenizer: Path) -> Iterator[_Chunk]:
        encode = encoder(tokenizer)
        for texts in (_lines if path.suffix == ".txt" else _texts)(path):
            rows = [[*encoding.ids, END_OF_TEXT] for encoding in encode(list(filter(None, texts)))]
            yield ragged.joined(rows, np.uint16)

    return [_unit(n, [path, tokenizer], tokenised) for n, path in enumerate(paths)]


def unofficial_reasons(files: Sequence[Path]) -> list[str]:
    """Returns the ways in which the raw files or the tokenizer are not the published ones.

    The number of blocks cannot show this, since any text of ten billion tokens gives that number.
    """
    texts = {path.name for path in files if _TEXT.fullmatch(path.name)}
    if not texts:
        return []
    reasons, published = [], published_files()
    if foreign_names := sorted(texts - published["finewebedu"]["files"].keys()):
        reasons.append(f"the text in {foreign_names[0]} is not FineWeb-Edu's")
    elif absent_names := [name for name in published["finewebedu"]["files"] if name not in texts]:
        reasons.append(f"the text lacks {', '.join(absent_names)}")
    checksum = hashlib.sha256(files[-1].read_bytes()).hexdigest()
    if checksum != published["gpt2"]["files"][TOKENIZER_FILE]["checksum"]:
        reasons.append(f"the tokenizer is not GPT-2's published {TOKENIZER_FILE}")
    return reasons


def _unit(number: int, files: Sequence[Path], read: Callable[..., Iterator[_Chunk]]) -> Unit:
    """Returns a unit of work that stores the documents from `read(*files)` in bounded parts."""

    def convert(advance: Advance) -> Iterator[NewPart]:
        chunks = _with_named_errors(files[0], read(*files))
        for part in itertools.count():
            part_chunks, tokens = [], 0
            for lengths, ids in chunks:
                advance(0)
                part_chunks.append({"lengths": lengths, "ids": ids})
                if (tokens := tokens + len(ids)) >= _TOKENS_PER_PART:
                    break
            if not tokens:
                break
            arrays = [(name, chunk[name]) for name in ("lengths", "ids") for chunk in part_chunks]
            yield NewPart("documents", f"{number:05}-{part:04}", arrays)
        if not part:
            raise UsageError(f"{files[0]} holds no text. Get it again.")
        advance(sum(path.stat().st_size for path in files))

    # The growth allows for the tokens being on disk twice until they have been shuffled.
    return Unit(name=f"documents_{number}", files=files, growth=1.5, convert=convert)


def _with_named_errors(path: Path, chunks: Iterator[_Chunk]) -> Iterator[_Chunk]:
    """Passes the chunks on, and turns a reading error into a message that names the file."""
    count = 0
    try:
        for lengths, ids in chunks:
            yield lengths, ids
            count += len(lengths)
    except (ValueError, OSError) as error:  # Arrow's errors are subclasses of these.
        raise UsageError(
            f"{path} cannot be read after document {count:,}: {str(error).rstrip('.')}. Mend the "
            "file, or get it again."
        ) from None


def _encoder(path: Path) -> Callable[[list[str]], Any]:
    """Loads the tokenizer, checks that it is GPT-2's, and returns a function to encode texts."""
    tokenizers = import_optional("Tokenising", "tokenizers")
    advice = f"Give GPT-2's {TOKENIZER_FILE} in --finewebedu_tokenizer_url."
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")).compile()
    except Exception as error:  # The library raises plain Exceptions.
        raise UsageError(f"{path} is no tokenizer: {error}. {advice}") from None
    if tokenizer.get_vocab_size() != VOCAB_SIZE or tokenizer.id_to_token(END_OF_TEXT) != _END:
        raise UsageError(f"{path} is another model's tokenizer. {advice}")
    options = {"add_special_tokens": False, "padding": None, "truncation": None}
    return functools.partial(tokenizer.encode_batch, **options)


def _lines(path: Path) -> Iterator[list[str]]:
    """Yields the documents of a text file, which has one on each line, in batches."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        numbered = enumerate(file, 1)
        while lines := list(itertools.islice(numbered, _DOCUMENTS_AT_ONCE)):
            for number, line in lines:
                if re.search("[\udc80-\udcff]", line):  # These stand for undecodable bytes.
                    raise UsageError(f"{path}, line {number:,}: it is not UTF-8. Save it as UTF-8.")
            yield [line.removesuffix("\n") for _, line in lines]


def _texts(path: Path) -> Iterator[list[str]]:
    """Yields the documents in a Parquet file's `text` column, in batches."""
    import pyarrow
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        column_types = {field.name: field.type for field in file.schema_arrow}
        if column_types.get("text") not in (pyarrow.string(), pyarrow.large_string()):
            raise ValueError(f"it has no column 'text' of strings, but {', '.join(column_types)}")
        for batch in file.iter_batches(_DOCUMENTS_AT_ONCE, columns=["text"], use_threads=False):
            yield batch.column("text").to_pylist()


def _read_ids(path: Path) -> Iterator[_Chunk]:
    """Yields the documents of an Arrow file that the reference's set-up has already tokenised.

    Empty documents are dropped, and a document that lacks the end-of-text token gets one.
    """
    import pyarrow

    with pyarrow.ipc.open_stream(path) as stream:
        if "input_ids" not in stream.schema.names:
            raise ValueError("it has no column 'input_ids'")
        for batch in stream:
            column = batch.column("input_ids")
            lengths = column.value_lengths().fill_null(0).to_numpy()
            lengths, ids = lengths[lengths > 0], column.flatten().to_numpy()
            if ((ids < 0) | (ids >= VOCAB_SIZE)).any():
                raise ValueError("an id is outside GPT-2's vocabulary")
            ends = np.cumsum(lengths)
            lacks_end = ids[ends - 1] != END_OF_TEXT
            ids = np.insert(ids, ends[lacks_end], END_OF_TEXT)
            yield (lengths + lacks_end).astype(np.int32), ids.astype(np.uint16)
