"""The notebook's side alone, with requests that no node of ours would make, and a very large folder."""

import os

import pytest
import xxhash

from nbcluster.files import listing
from nbcluster.files.home import Home
from nbcluster.files.rules import Names
from nbcluster.files.staying import Staying
from nbcluster.protocol import peers as p


@pytest.fixture
def home(tmp_path):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "precious").write_bytes(b"mine")
    return Home(str(tmp_path / "notebooks"), Names(list), Staying(), int)


@pytest.mark.parametrize("path", ["{}/precious", "a/../../precious", "./../precious", "a/.git/x", "", "a\0"])
@pytest.mark.parametrize("stamp", [(1, 0, 0), None, p.FOLDER], ids=["write", "remove", "mkdir"])
def test_a_path_that_leads_elsewhere_is_refused(home, tmp_path, path, stamp):
    path = path.format(tmp_path)
    change = p.Change(path, stamp, xxhash.xxh3_128_digest(b"x"), False, xxhash.xxh3_128_digest(b"mine"))
    offer = p.Offer("", "", "../node", [change], {}, "", "")
    verdicts, _ = home.receiver.take(offer, lambda pieces: lambda _: [b"x"], max)
    assert verdicts.refused == [path] and os.listdir(tmp_path / "notebooks") == []
    assert (tmp_path / "precious").read_bytes() == b"mine"
    assert home.read(p.ReadFiles("", [(path, 0, 10)])) == [None]


def test_a_file_that_changed_on_its_way_is_not_taken(home, tmp_path):
    change = p.Change("x", (1, 0, 0), xxhash.xxh3_128_digest(b"x"), False, b"")
    verdicts, _ = home.receiver.take(
        p.Offer("", "", "a", [change], {}, "", ""), lambda _: lambda _: [b"y"], max
    )
    assert verdicts == p.Verdicts() and os.listdir(tmp_path / "notebooks") == []


def test_folders_past_the_most_that_is_scanned_are_marked_unless_they_are_chosen(home, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MOST_SCANNED", 10)
    for folder, count in {"a": 11, "b": 4, "c": 4, "d": 1}.items():
        (tmp_path / "notebooks" / folder).mkdir()
        for number in range(count):
            (tmp_path / "notebooks" / folder / str(number)).touch()
    for _ in range(2):
        found = home.list_folder(p.ListFolder("", {"": b""}, [], [])).directories
        unscanned = [name for name, item in found[""].items.items() if item[2] is p.Kind.UNSCANNED]
        assert (sorted(found), sorted(unscanned)) == (["", "b", "c"], ["a", "d"])
    assert len(home.list_folder(p.ListFolder("", {}, [], ["a"])).directories["a"].items) == 11
