import pytest

from algoperf.cli.main import main
from tests import support
from tests.language import raw


def prepare_both(raw_dir, data_dir, tokenizer):
    flags = f"--raw_dir={raw_dir}", f"--finewebedu_tokenizer_url={tokenizer}"
    flags += f"--data_dir={data_dir}", "--num_decompression_threads=1"
    assert main(["data", "prepare", "--wmt", "--finewebedu", *flags]) == 0
    return data_dir


@pytest.fixture(scope="session")
def raw_text(tmp_path_factory):
    files = raw.members() | raw.parquet_files() | {"tokenizer.json": raw.tokenizer()}
    return raw.write_files(tmp_path_factory.mktemp("raw_text"), files)


@pytest.fixture(scope="session")
def texts(raw_text, tmp_path_factory):
    """A --data_dir for both."""
    return prepare_both(raw_text, tmp_path_factory.mktemp("texts"), raw_text / "tokenizer.json")


@pytest.fixture(scope="session")
def gpt2():
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("openai-community/gpt2", "tokenizer.json")
    except OSError as error:
        support.need(False, f"GPT-2's tokenizer from Hugging Face: {error}")


@pytest.fixture(scope="session")
def real_pairs():
    folder = support.real_sample("wmt-sample")
    sides = ((folder / f"sample.de-en.{side}").read_text().split("\n") for side in ("de", "en"))
    return [pair for pair in zip(*sides, strict=True) if all(pair)]


@pytest.fixture(scope="session")
def real_texts(real_pairs, gpt2, tmp_path_factory):
    """The same from the real sample, whose English side also serves as documents."""
    folder = tmp_path_factory.mktemp("real_texts")
    splits = {"train": real_pairs[80:], "validation": real_pairs[:40], "test": real_pairs[40:80]}
    raw.write_pairs(folder, **splits)
    support.write(folder / "documents.txt", "\n".join(english for _, english in real_pairs))
    return prepare_both(folder, folder, gpt2)
