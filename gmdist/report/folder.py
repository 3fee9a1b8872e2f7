"""A report's folder, which may also hold the user's files. Only those that gmdist wrote are ever replaced."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gmdist.errors import GmdistError

PAGE = "index.html"
#: The digests of what gmdist has written here.
_RECORD = ".gmdist-report.json"
_SIGNATURE = b'<meta name="generator" content="gmdist">'


def check_folder(folder: Path) -> None:
    """Refuse, before a run starts, a folder whose page or earlier figures could not be replaced."""
    with _named_errors(folder):
        if folder.is_file():
            raise GmdistError(f"report: {folder} exists and is not a gmdist report; move it away")
        record = _read_record(folder)
        _refuse_users_files(folder, {PAGE, *record}, record)


def replace_report(folder: Path, files: dict[str, bytes]) -> None:
    """Nothing is replaced until every file has been written, so a full disk leaves the last report whole."""
    with _named_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        record = _read_record(folder)
        _refuse_users_files(folder, files, record)
        outdated = [name for name in record.keys() - files.keys() if _is_ours(folder / name, record)]
        new = {name: [_digest(data)] for name, data in files.items()}
        # While files are being replaced, the old and the new are both ours.
        both = {name: record.get(name, []) + new.get(name, []) for name in record | new}
        with TemporaryDirectory(prefix=".gmdist-", dir=folder) as drafts:
            steps = [(_RECORD, json.dumps(both).encode()), *files.items(), (_RECORD, json.dumps(new).encode())]
            for number, (_, data) in enumerate(steps):
                Path(drafts, str(number)).write_bytes(data)
            for name in outdated:
                (folder / name).unlink()
            for number, (name, _) in enumerate(steps):
                Path(drafts, str(number)).replace(folder / name)


@contextmanager
def _named_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GmdistError(
            f"report: cannot write {folder} ({error.strerror}); use `gmdist report STORE --out FOLDER`"
        ) from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _refuse_users_files(folder: Path, names: Iterable[str], record: dict[str, list[str]]) -> None:
    for path in (folder / name for name in names):
        if path.exists() and not _is_ours(path, record) and (path.is_dir() or path.stat().st_size):
            raise GmdistError(
                f"report: {path} exists and is not a gmdist report's file, or has been edited; move it away"
            )


def _is_ours(path: Path, record: dict[str, list[str]]) -> bool:
    return path.is_file() and _digest(path.read_bytes()) in record.get(path.name, [])


def _read_record(folder: Path) -> dict[str, list[str]]:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        return {name: list(digests) for name, digests in record.items() if Path(name).name == name}
    except (FileNotFoundError, ValueError, AttributeError, TypeError):
        return _judged_by_the_page(folder)


def _judged_by_the_page(folder: Path) -> dict[str, list[str]]:
    """For a report with no record, as 0.2.0 wrote them: its page, and the figures that were drawn for that page."""
    page = folder / PAGE
    text = page.read_bytes() if page.is_file() else b"absent"
    if text and _SIGNATURE not in text[:500]:
        return {}
    record, is_cut_short = {PAGE: [_digest(text)]}, b"</html>" not in text
    for png in folder.glob("*.png"):
        # The page holds each PNG. It was written last, within a moment of them and their PDFs.
        ours = [png] if base64.b64encode(png.read_bytes()) in text else []
        for path in [png, png.with_suffix(".pdf")] if ours or is_cut_short else []:
            if path.is_file() and abs(page.stat().st_mtime - path.stat().st_mtime) < 2:
                ours += [path] if b"Matplotlib" in path.read_bytes() else []
        record |= {path.name: [_digest(path.read_bytes())] for path in ours}
    return record
