"""Opening users' files, with errors that name them."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gmdist.errors import GmdistError

MAX_TEXT_BYTES = 2**30


class NotTextError(GmdistError):
    """A file that was read as text is not UTF-8."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what goes wrong with a file into an error that names it."""
    try:
        yield
    except GmdistError:
        raise
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NotTextError(f"{path}: is not UTF-8 text, at line {line}; save it as UTF-8 text") from None
    except OSError as error:
        raise GmdistError(f"{path}: cannot be read ({error.strerror or error})") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise GmdistError(f"{path}: cannot be read ({str(error).splitlines()[0]})") from None


def require_within_limit(path: Path, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise GmdistError(
            f"{path}: holds more than the limit of {MAX_TEXT_BYTES >> 30} GiB of text; save it as .parquet or .npy"
        )


def read_text(path: Path) -> str:
    """The text of a file, or of a .gz file once expanded, with every line ending as a newline."""
    with reading(path):
        require_within_limit(path, path.stat().st_size)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            data = stream.read(MAX_TEXT_BYTES + 1)  # a small gzip may expand without end
        require_within_limit(path, len(data))
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
