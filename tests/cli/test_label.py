"""`unite label` as a server, and its edits of points.csv."""

import http.client
import json
import random
import re
import signal
import socket
import subprocess
import threading
import tracemalloc
from collections import Counter
from contextlib import suppress
from unittest import mock
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unite
from tests.support.commands import BIN, offline_environment, refusal, sets
from tests.support.labelling import SMALL, labelling, rows, write_photos
from unite.data.points.table import parse_points, read_points, standing
from unite.labelling import answers, saved_file
from unite.labelling.answers import Answers, Change, Place


def call(address, route="", body=None):
    """Returns the status, and the body or else where it leads."""
    parts = urlsplit(address)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.request("POST" if body else "GET", parts.path + route, body and json.dumps(body))
    reply = connection.getresponse()
    return reply.status, reply.read() or f"http://{parts.netloc}{reply.getheader('Location')}"


def question(address):
    return json.loads(call(address, "state")[1])["question"]


def test_only_the_page_with_the_token_reads_or_writes(tmp_path):
    write_photos(tmp_path, 2)
    (tmp_path / "class_names.txt").write_text("red\ngreen\n")
    with labelling(tmp_path) as launch:
        address = call(launch)[1]
        assert urlsplit(address).hostname == "127.0.0.1"
        change = [[question(address)["place"], None, "red"]]
        for other in (launch, address[:-2] + "/", address.rsplit("/", 2)[0] + "/"):
            assert {call(other, *asked)[0] for asked in ([], ["state"], ["change", change])} == {
                403
            }
        assert call(address, "change", [[change[0][0], None, "two\nlines"]])[0] == 409
        assert call(address, "change", {"a": 1})[0] == 400
        assert call(address, 'photo?place=["class_names.txt",0,0]')[0] == 409
        assert not (tmp_path / "points.csv").exists()
        assert call(address, "change", change)[0] == 200
        assert b"class list" in call(address, "rename", ["red", "pink"])[1]

        good = (tmp_path / "points.csv").read_text()
        (tmp_path / "points.csv").write_text(broken := good + 'a.png,1,1,"sofa\n')
        assert b"line 3 has a quote" in call(address, "change", [[change[0][0], "red", ""]])[1]
        assert (tmp_path / "points.csv").read_text() == broken


def test_a_class_that_the_settings_lack_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(SMALL, "CLASS_NAMES", ["red", "green"])
    with labelling(write_photos(tmp_path, 1)) as launch:
        address = call(launch)[1]
        for name in ("Red", "pink"):
            call(address, "change", [[question(address)["place"], None, name]])
        n_rows, [reason] = json.loads(call(address, "state")[1])["refused"]
        assert (n_rows, "CLASS_NAMES lacks “pink”" in reason) == (1, True)
        (tmp_path / "points.csv").unlink()
    assert "has lost 2 of your answers" in caplog.text


def test_an_image_that_is_gone_is_left_out(tmp_path):
    with labelling(write_photos(tmp_path, 2)) as launch:
        address = call(launch)[1]
        (tmp_path / "images/1 <i>&,.png").unlink()  # which comes first
        assert question(address)["place"][0] == "images/0 <i>&,.png"


def test_a_port_that_is_taken_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mine:
        assert "another --port" in refusal("label", tmp_path, "--port", mine.getsockname()[1])


@pytest.mark.slow("1", "2", "3", "4", "5", "ctrl")
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, "ctrl-c"])
def test_a_kill_loses_at_most_the_answer_in_flight(tmp_path, seed):
    root = write_photos(tmp_path / "data")
    environment = offline_environment(tmp_path) | {"BROWSER": "true"}
    command = [BIN / "unite", "label", root, *sets(SMALL)]
    ending = signal.SIGINT if seed == "ctrl-c" else signal.SIGKILL
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        address = next(filter(None, (re.search(r"http\S+", line) for line in process.stderr)))[0]
        threading.Timer(random.Random(seed).uniform(1, 2), process.send_signal, [ending]).start()
        confirmed = []
        with suppress(OSError, http.client.HTTPException):
            while True:  # with no pause, so that the kill is likely to fall on a write
                n = len(confirmed)
                place, name = [f"images/{n % 8} <i>&,.png", n // 8 % 129, n // 1032], "abc"[n % 3]
                assert call(address, "change", [[place, None, name]])[0] == 200
                confirmed.append([*map(str, place), name])
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (0 if seed == "ctrl-c" else -signal.SIGKILL)
    kept = rows(root)[1:]
    assert kept[: len(confirmed)] == confirmed
    assert 3 < len(confirmed) <= len(kept) <= len(confirmed) + 1
    assert unite.check(root, settings=SMALL)["files"]["unused"] == {}


def test_the_work_of_an_answer_does_not_grow_with_the_file(tmp_path):
    """Counts calls and memory, which a busy machine leaves alone. A copy of 8,000 takes 290 kB."""
    image, path = "images/0 <i>&,.png", write_photos(tmp_path, 2) / "points.csv"
    lines = (f'"{image}",{n % 129},{n // 129},{"ab"[n % 2]}\n' for n in range(8000))
    path.write_text("image,x,y,class\n" + "".join(lines), "utf-8-sig")
    calls, work = [], {}
    with labelling(tmp_path) as launch:
        address = call(launch)[1]
        for before, after in [(None, "a"), ("a", None), (None, "b"), ("b", "a")] * 2:
            if before is None:
                place = question(address)["place"]
            calls.clear()
            threading.setprofile(lambda *_: calls.append(0))  # each request has a new thread
            tracemalloc.start()
            try:
                assert json.loads(call(address, "change", [[place, before, after]])[1])
                question(address)
                peak = tracemalloc.get_traced_memory()[1]
                work.setdefault((before, after), []).append((len(calls), peak))
            finally:
                tracemalloc.stop()
                threading.setprofile(None)
    for of_one_kind in work.values():
        n_calls, n_bytes = map(min, zip(*of_one_kind, strict=True))
        assert n_calls < 8000
        assert n_bytes < 200_000
    assert [row[3] for row in rows(tmp_path)[8000:]] == ["b", "a", "a"]


@given(
    st.lists(st.tuples(st.integers(0, 3), st.none() | st.text("a7'=\",; é", max_size=3))),
    st.sampled_from([0, 1000]),
    st.integers(0, 9),
)
def test_the_file_follows_any_changes_and_keeps_what_else_it_holds(
    tmp_path_factory, steps, few_rows, killed_at
):
    path = tmp_path_factory.mktemp("answers") / "points.csv"
    start = 'note;image;x;y;class\n"two\nlines";a.png;9,5;9;mine\n\n'
    path.write_text(start, newline="\r\n")
    expected, store = {Place("images/a.png", 9, 9): "mine"}, Answers(path, ["images/a.png"])
    for number, (x, typed) in enumerate(steps):
        place, name = Place("images/a.png", x, 2), typed and answers.class_name(typed)
        store = Answers(path, [place.image]) if number == killed_at else store
        with mock.patch.object(answers, "_FEW_ROWS", few_rows):
            assert store.apply([Change(place, expected.pop(place, None), name)])
        expected |= {} if name is None else {place: name}
        in_file = standing(parse_points(path.read_text("utf-8-sig"), path).rows)
        assert {int(row.point.x): row.point.name for row in in_file} == {
            place.x: name for place, name in expected.items()
        }
        assert (store.read(), store.class_counts()) == (expected, Counter(expected.values()))
    store.tidy()
    assert len(parse_points(text := path.read_text("utf-8-sig"), path).rows) == len(expected)
    assert text.startswith(start)
    assert Answers(path, ["images/a.png"]).lost(1) == (0, [])


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([None, "", "a", "b"]))), st.data())
def test_any_older_copy_is_made_good_after_a_restart(tmp_path_factory, steps, data):
    (path := tmp_path_factory.mktemp("answers") / "points.csv").write_text("image,x,y,class\n")
    store, copies = Answers(path, ["a.png"]), [path.read_text()]
    for x, name in steps:
        place = Place("a.png", x, 2)
        store.apply([Change(place, store.get(place), name)], {place: {"how": f"={x}"}})
        copies.append(path.read_text())
    given = store.read()
    path.write_text(data.draw(st.sampled_from(copies)) + "a.png,7,7,mine\n", newline="\r\n")
    store = Answers(path, ["a.png"])
    store.settle_lost(store.lost(0)[0], restore=True)
    assert store.read() == given | {Place("a.png", 7, 7): "mine"}
    assert store.notes("how") == {place: f"={place.x}" for place in given}


def test_a_rename_reaches_every_row_and_is_undone(tmp_path):
    lines = ["a.png,1,1,cat", "a.png,1,1,dog", "a.png,2,2,Cat", "gone.png,3,3,cat"]
    (path := tmp_path / "points.csv").write_text("\n".join(["image,x,y,class", *lines]))
    changes = (store := Answers(path, ["a.png"])).rename("cat", "lion")
    assert [row[3] for row in rows(tmp_path)[1:]] == ["lion", "dog", "lion", "lion"]
    store.apply([Change(place, after, before) for place, before, after in changes])
    assert [row[3] for row in rows(tmp_path)[2:]] == ["dog", "Cat", "cat"]
    store.apply([Change(Place("a.png", 1, 1), "dog", None)])
    assert store.refused(1) == (1, ["Line 3: gone.png is no training or validation image."])


def test_half_a_row_is_no_answer(tmp_path):
    (path := tmp_path / "points.csv").write_text("image,x,y,class\na,1,1,c\0\0\0", "utf-8-sig")
    assert not read_points(path).rows
    Answers(path, ["a"]).apply([Change(Place("a", 1, 1), None, "cat")])
    assert rows(tmp_path)[1:] == [["a", "1", "1", "cat"]]


def test_what_another_program_writes_meanwhile_stays(tmp_path, monkeypatch):
    (target := tmp_path / "mine.csv").write_text("image,x,y,class\n")
    target.chmod(0o660)
    (path := tmp_path / "points.csv").symlink_to(target)
    store, change = Answers(path, ["a.png"]), [Change(Place("a.png", 1, 2), None, "cat")]
    with monkeypatch.context() as patch:
        other = "image,x,y,class\na.png,5,5,dog"
        patch.setattr(saved_file, "sync", lambda _: path.write_text(other))
        with pytest.raises(unite.UserError, match="Another program"):
            store.apply(change)
    store.apply(change)
    assert target.read_text("utf-8-sig") == "image,x,y,class\na.png,5,5,dog\na.png,1,2,cat\n"
    assert target.stat().st_mode & 0o777 == 0o660
