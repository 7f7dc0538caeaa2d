"""`unite label` as a server, and its edits of points.csv."""

import http.client
import json
import random
import re
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unite
from tests.support.commands import BIN, offline_environment, refusal, sets
from tests.support.labelling import SMALL, labelling, rows, write_photos
from unite.labelling import answers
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


@given(st.lists(st.tuples(st.integers(0, 3), st.none() | st.text("a7'=\",; é", max_size=3))))
def test_the_file_follows_any_changes_and_keeps_what_else_it_holds(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("answers") / "points.csv"
    start = 'note;image;x;y;class\n"two\nlines";a.png;9,5;9;mine\n\n'
    path.write_text(start, newline="\r\n")
    expected = {Place("images/a.png", 9, 9): "mine"}
    for x, typed in steps:
        place, name = Place("images/a.png", x, 2), typed and answers.class_name(typed)
        Answers(path, [place.image]).apply([Change(place, expected.pop(place, None), name)])
        expected |= {} if name is None else {place: name}
    assert Answers(path, ["images/a.png"]).read() == expected
    assert path.read_text("utf-8-sig").startswith(start)


def test_what_another_program_writes_meanwhile_stays(tmp_path, monkeypatch):
    (target := tmp_path / "mine.csv").write_text("image,x,y,class\n")
    target.chmod(0o660)
    (path := tmp_path / "points.csv").symlink_to(target)
    store, change = Answers(path, ["a.png"]), [Change(Place("a.png", 1, 2), None, "cat")]
    with monkeypatch.context() as patch:
        patch.setattr(answers, "sync", lambda _: path.write_text("image,x,y,class\na.png,5,5,dog"))
        with pytest.raises(unite.UserError, match="Another program"):
            store.apply(change)
    store.apply(change)
    assert target.read_text("utf-8-sig") == "image,x,y,class\na.png,5,5,dog\na.png,1,2,cat\n"
    assert target.stat().st_mode & 0o777 == 0o660
