"""Opening users' files, with errors that name them."""

import csv
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gmdist.errors import GmdistError

MAX_TEXT_BYTES = 2**30


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what goes wrong with a file into an error that names it."""
    try:
        yield
    except GmdistError:
        raise
    except UnicodeDecodeError:
        raise GmdistError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise GmdistError(f"{path}: cannot be read ({error.strerror or error})") from None
    except (ValueError, EOFError, zipfile.BadZipFile, csv.Error) as error:
        raise GmdistError(f"{path}: cannot be read ({str(error).splitlines()[0]})") from None


def read_text(path: Path) -> str:
    with reading(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise GmdistError(f"{path}: is past the limit of {MAX_TEXT_BYTES >> 30} GiB for text; save it as .npy")
        return path.read_text(encoding="utf-8-sig")
