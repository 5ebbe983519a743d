"""Public datasets. `named:SET/FILE` resolves to a file under $ARCHLAB_DATA, or to a download."""

import os
import re
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from archlab.data import files
from archlab.data.cache import get_or_build_entry
from archlab.errors import InvalidInputError

HOST = "https://github.com"
TIMEOUT = 5  # socket timeout, in seconds

# Local name pattern -> path on HOST, at a pinned commit or release. The first match is used.
_MULTI30K = "multi30k/dataset/raw/a3d2e0d/data/task1"
REMOTE_PATHS = {
    r"multi30k/test2016\.(\w+)": rf"{_MULTI30K}/raw/test_2016_flickr.\1.gz",
    r"multi30k/(\w+\.\w+)": rf"{_MULTI30K}/raw/\1.gz",
    r"multi30k/tok/test2016\.(\w+)": rf"{_MULTI30K}/tok/test_2016_flickr.lc.norm.tok.\1",
    r"multi30k/tok/(\w+)\.(\w+)": rf"{_MULTI30K}/tok/\1.lc.norm.tok.\2",
    r"e2e/e2e-dataset\.zip": "tuetschek/e2e-dataset/releases/download/v1.0.0/e2e-dataset.zip",
    r"scan/(\w+/\w+\.txt)": r"brendenlake/SCAN/raw/c4b756c/\1",
    r"scitldr/(\w+\.jsonl)": r"allenai/scitldr/raw/5ccad9c/SciTLDR-Data/SciTLDR-A/\1",
    r"tatoeba/cmn\.txt": "Acemyzoe/nlp-translation/raw/4fc11c6/cmn-eng.zip/cmn.txt",
    r"tinyshakespeare/input\.txt": "karpathy/char-rnn/raw/6f9487a/data/tinyshakespeare/input.txt",
    r"wikitext2/(\w+\.txt)": r"pytorch/examples/raw/77f55b9/word_language_model/data/wikitext-2/\1",
}


def _split_archive_path(name: str) -> list[str]:
    return re.split(r"(?<=\.zip)/|$", name, maxsplit=1)


def resolve_dataset_file(name: str) -> Path:
    """Return the local path of `SET/FILE` or `SET/ARCHIVE.zip/FILE`, downloading if needed."""
    file, member = _split_archive_path(name)
    data_directory = os.environ.get("ARCHLAB_DATA")
    if data_directory and files.path_exists(
        local_path := Path(data_directory).expanduser() / file, "ARCHLAB_DATA: "
    ):
        return local_path / member
    remedy = (
        f"Put the file at $ARCHLAB_DATA/{file} (ARCHLAB_DATA is {data_directory or 'not set'})."
    )
    remote_paths = (
        m.expand(remote_path)
        for p, remote_path in REMOTE_PATHS.items()
        if (m := re.fullmatch(p, file))
    )
    if (remote_path := next(remote_paths, None)) is None:
        raise InvalidInputError(f"{file} is not a file of a named dataset. {remedy}")
    remote_file, remote_member = _split_archive_path(remote_path)
    url = f"{HOST}/{remote_file}"

    def download(directory: Path) -> None:
        destination = directory / Path(remote_file).name
        try:
            with urlopen(url, timeout=TIMEOUT) as response, destination.open("wb") as output:
                shutil.copyfileobj(response, output)
                if response.length:
                    raise HTTPException("the connection closed early")
            with files.open_decompressed(destination / remote_member / member):
                pass  # raises if the archive lacks the member, so that it is not cached
        except (OSError, HTTPException, InvalidInputError) as error:
            raise InvalidInputError(
                f"Cannot download {url}: {str(error).rstrip('.')}. {remedy}"
            ) from error

    return (
        get_or_build_entry("downloads", remote_file, download)
        / Path(remote_file).name
        / remote_member
        / member
    )
