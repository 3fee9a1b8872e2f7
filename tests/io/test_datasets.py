import gzip
import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from sklearn.datasets import load_iris

from gmdist import GmdistError, load_dataset
from gmdist.io import datasets

IMAGES, LABELS = np.arange(24, dtype=np.uint8).reshape(4, 2, 3), np.array([3, 1, 4, 1], np.uint8)


@pytest.fixture
def folder(tmp_path):
    """Tiny data sets in the original formats."""
    folder = tmp_path / "served"
    folder.mkdir()
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for name in ("data_batch_1.bin", "test_batch.bin"):
            (folder / name).write_bytes(data := np.c_[LABELS, np.full((4, 3072), 200, np.uint8)].tobytes())
            entry = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return folder


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_downloads_are_checked_and_kept(name, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("GMDIST_DATA", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, official = f"http://127.0.0.1:{server.server_port}/", datasets.SOURCES[name][1]
        monkeypatch.setitem(datasets.SOURCES, name, (url, official))
        with pytest.raises(GmdistError, match=f"{next(iter(official))} .its checksum is wrong"):
            load_dataset(name)
        own = {file: f"md5:{hashlib.md5((folder / file).read_bytes()).hexdigest()}" for file in official}
        monkeypatch.setitem(datasets.SOURCES, name, (url, own))
        downloaded = load_dataset(name)
        server.shutdown()
    for data in (downloaded, load_dataset(name), load_dataset(name, folder)):
        np.testing.assert_array_equal(data.y_test, LABELS)
        np.testing.assert_array_equal(
            data.x_train, IMAGES.reshape(4, 6) if name == "mnist" else np.full((4, 3072), 200)
        )


@pytest.mark.parametrize(("name", "file"), [("mnist", "t10k-images-idx3-ubyte.gz"), ("cifar10", "data_batch_1.bin")])
@pytest.mark.parametrize(
    "harm",
    [
        lambda data: data[:-9],
        lambda _: b"<html>not found</html>",
        lambda _: gzip.compress(b"\0\0\x08\3" + bytes(20)),
        None,
    ],
)
def test_a_truncated_or_wrong_file_is_named(name, file, harm, folder):
    if harm:
        (folder / file).write_bytes(harm((folder / file).read_bytes()))
    else:
        (folder / file).unlink()
    with pytest.raises(GmdistError, match=file):
        load_dataset(name, folder)


def test_own_files(tmp_path):
    (tmp_path / "d.csv").write_text("kind;a;b\ncat;1,5;2\ndog;3;4\n")
    data = load_dataset(tmp_path / "d.csv", target="kind")
    assert (data.x_train.tolist(), data.y_train.tolist()) == ([[1.5, 2], [3, 4]], ["cat", "dog"])
    (tmp_path / "e.csv").write_text("1.5,2,cat\n3,4,dog\n")
    assert load_dataset(tmp_path / "e.csv").y_train.tolist() == ["cat", "dog"]
    np.savez(tmp_path / "d.npz", X=IMAGES, y=LABELS)
    assert load_dataset(tmp_path / "d.npz").x_train.shape == (4, 6)
    np.savez(tmp_path / "bad.npz", x=IMAGES, y=LABELS[:2])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "d.npz").read_bytes()[:100])
    for name, target, message in (
        ("bad.npz", None, "one finite target"),
        ("cut.npz", None, "cut.npz"),
        ("d.csv", "knid", "did you mean 'kind'"),
        ("d.csv", None, "line 2, column 'kind'"),
    ):
        with pytest.raises(GmdistError, match=message):
            load_dataset(tmp_path / name, target=target)


def test_a_label_may_hold_another_delimiter_and_any_space(tmp_path):
    (tmp_path / "x.csv").write_text("a,kind\n1.5,salt; dry\n2.5,salt;\u00a0dry\n3.5,wet\n", encoding="utf-8")
    assert load_dataset(tmp_path / "x.csv").y_train.tolist() == ["salt; dry", "salt; dry", "wet"]


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "rownames", "row.names", "Id", "index", "X", "sample_id"])
def test_row_numbers_are_never_a_feature(name, tmp_path):
    iris, path = load_iris(as_frame=True), tmp_path / "iris.csv"
    iris.frame.to_csv(path, index_label=name)
    if name in ("Id", "index", "X", "sample_id"):
        with pytest.raises(GmdistError, match=f"column '{name}' looks like row numbers.*`drop`"):
            load_dataset(path)
    else:
        np.testing.assert_array_equal(load_dataset(path).x_train, iris.data)
    data = load_dataset(path, drop=[name])
    np.testing.assert_array_equal(data.x_train, iris.data)
    np.testing.assert_array_equal(data.y_train, iris.target)


@pytest.mark.parametrize("label", ["NA", "?", "nan", "N/A", "null", "None", "<NA>", "#N/A", "-", ""])
@pytest.mark.parametrize("usual", ["cat", "1"])
def test_a_missing_label_is_refused_with_its_line(label, usual, tmp_path):
    (tmp_path / "x.csv").write_text(f"a,y\n1.5,{usual}\n2.5,{label}\n3.5,{usual}\n")
    with pytest.raises(GmdistError, match=r"line 3, column 'y'.*delete the row"):
        load_dataset(tmp_path / "x.csv")


def test_a_missing_label_is_refused_in_npz(tmp_path):
    np.savez(tmp_path / "x.npz", x=IMAGES, y=np.array(["cat", np.nan, "dog", "cat"]))
    with pytest.raises(GmdistError, match="y holds 'nan', a missing label"):
        load_dataset(tmp_path / "x.npz")


@pytest.mark.parametrize("labels", [["none", "mild"], ["+", "-"], ["<=50K", ">50K"], ["True", "False"], ["1-5", "6+"]])
def test_unusual_classes_are_kept(labels, tmp_path):
    (tmp_path / "x.csv").write_text("a,y\n1.5,{}\n2.5,{}\n".format(*labels))
    assert load_dataset(tmp_path / "x.csv").y_train.tolist() == labels


@pytest.mark.parametrize("cell", ['"1,234.5"', "$5", "12%"])
def test_formatted_numbers_are_not_classes(cell, tmp_path):
    (tmp_path / "x.csv").write_text(f"a,y\n1.5,{cell}\n2.5,{cell}\n")
    with pytest.raises(GmdistError, match=r"line 2, column 'y'.*save plain numbers"):
        load_dataset(tmp_path / "x.csv")


def test_choosing_the_target_and_dropping_columns(tmp_path):
    (path := tmp_path / "x.csv").write_text("kind,a,b,note\ncat,1.5,2,\ndog,3,4,seen twice\n")
    data = load_dataset(path, drop=["kind", "note"])
    assert (data.x_train.tolist(), data.y_train.tolist()) == ([[1.5], [3]], [2, 4])
    for options, message in (
        ({"drop": ["note"]}, "column 'kind'.*if it is the target, name it in `target`"),
        ({"drop": ["nte"]}, "did you mean 'note'"),
        ({"drop": ["a"], "target": "a"}, "'a' is the target"),
    ):
        with pytest.raises(GmdistError, match=message):
            load_dataset(path, **options)
    with pytest.raises(GmdistError, match="digits has no named columns"):
        load_dataset("digits", drop=["a"])
    path.write_text("cat,1.5,2\ndog,3,4\n")
    data = load_dataset(path, target="1", drop=["3"])
    assert (data.x_train.tolist(), data.y_train.tolist()) == ([[1.5], [3]], ["cat", "dog"])
