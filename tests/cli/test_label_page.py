"""The labelling page, with real key events in Chromium and in Firefox."""

import io
import re
import shlex
import threading
import time

import numpy as np
import pytest
from PIL import Image

import unite
from tests.support.browsers import tabs_of
from tests.support.commands import unite as command
from tests.support.datasets import add_line
from tests.support.labelling import COLOURS, SMALL, labelling, rows, truth, write_photos
from unite.data.points.table import parse_points, read_points
from unite.labelling import curve, session, suggest
from unite.tasks.colours import class_colours

HOSTILE = '</script><b>"a", b; 壁'


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def open_tab(request, tmp_path_factory):
    with tabs_of(request.param, str(tmp_path_factory.mktemp("browser"))) as opener:
        yield opener


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "data", 3)


class User:
    """Waits after each action until the page shows a question."""

    def __init__(self, tab):
        self.tab, self.see = tab, tab.evaluate
        self.wait()

    def wait(self, condition="!busy && !!state.question"):
        deadline = time.monotonic() + 60
        while not self.see(condition):
            assert time.monotonic() < deadline, self.text("#message")
            time.sleep(0.02)

    def reload(self):
        self.tab.goto(self.see("location.href"))
        self.wait()

    def type(self, text):
        self.tab.keys(*((kind, key) for key in text for kind in ("down", "up")))

    def press(self, *keys):
        self.tab.keys(*(("down", key) for key in keys), *(("up", key) for key in keys[::-1]))
        self.wait()

    def answer(self, *names):
        for name in names:
            self.type(name)
            self.press("Enter")

    def box(self, selector):
        return self.see(f"document.querySelector('{selector}').getBoundingClientRect().toJSON()")

    def click(self, selector, **how):
        self.see(f"document.querySelector('{selector}').scrollIntoView({{block: 'nearest'}})")
        box = self.box(selector)
        self.tab.click(box["x"] + 9, box["y"] + 9, **how)
        self.wait()

    def text(self, selector):
        return self.see(f"document.querySelector('{selector}').textContent")

    @property
    def place(self):
        return self.see("state.question.place")


@pytest.fixture
def user(open_tab, photos):
    with labelling(photos) as address:
        yield User(tab := open_tab(address))
        tab.close()


def names(root):
    path = root / "points.csv"
    return [row.point.name for row in parse_points(path.read_text("utf-8-sig"), path).rows]


def test_a_name_is_one_answer_and_is_what_was_typed(user, photos):
    typed = ["vegetable", "tablet", "c", "3d printer", "étagère", "table", "=1+1", "May 5", HOSTILE]
    user.answer(*typed, "TABLE")
    assert names(photos) == [*typed, "table"]
    assert [row[3] for row in rows(photos)[7:9]] == ["'=1+1", "'May 5"]
    assert user.see("document.querySelectorAll('main b, #history b').length") == 0

    third = user.see("state.question.choices[2]")
    user.answer("3")
    first = user.see("state.question.choices[0]")
    user.answer("")
    user.type("vege")
    user.press("ArrowDown")
    user.press("Enter")
    user.press(" ")
    assert names(photos)[10:] == [third, first, "vegetable", ""]


def test_a_double_click_and_a_held_key_are_one_answer(user, photos):
    user.answer("a")
    user.click("#choices button", count=2)
    user.click("h1")
    user.click("#choices button", count=2, pause=300)  # the second falls on the next question
    user.press(" ")
    assert names(photos) == ["a", "a", "a", ""]
    for _ in range(3):
        user.tab.keys(("down", "Enter"))
        user.wait()
    user.tab.keys(("up", "Enter"))
    assert names(photos) == ["a", "a", "a", "", "a"]


def test_nothing_is_taken_for_a_point_that_is_not_shown_yet(user, photos, monkeypatch):
    user.answer("a")
    released, state = threading.Event(), session.Session.state
    monkeypatch.setattr(session.Session, "state", lambda *given: released.wait() and state(*given))
    for name in "bc":
        user.type(name)
        user.tab.keys(("down", "Enter"), ("up", "Enter"))
    released.set()
    user.wait()
    assert "was not taken" in user.text("#message")
    user.answer("d")
    assert names(photos) == ["a", "b", "d"]


@pytest.mark.slow("firefox")
def test_the_file_is_the_only_store(user, photos, open_tab):
    path = photos / "points.csv"
    user.answer("tabel", "chair")
    path.write_text(path.read_text().replace("tabel", "table"))
    user.reload()
    user.answer("sofa")
    assert names(photos) == ["table", "chair", "sofa"]

    later = User(open_tab(user.see("location.href")))
    later.answer("lamp", "bed")
    later.tab.close()
    user.answer("rug")  # about the point that the other tab has answered
    assert "another tab" in user.text("#message")
    assert names(photos) == ["table", "chair", "sofa", "lamp", "bed"]
    assert "Change “lamp”" in user.text("#title")
    user.press("Escape")
    user.answer("rug")
    user.press("Control", "s")
    assert names(photos) == ["table", "chair", "sofa", "lamp", "bed", "rug"]

    path.write_text(path.read_text().replace("rug", "mat"))
    user.press("Control", "z")
    assert names(photos) == ["table", "chair", "sofa", "lamp", "bed", "mat"]

    path.unlink()
    user.reload()
    assert (user.text("#count"), user.text("#classes")) == ("Answers: 0", "")
    given = []
    while any(len({image for image, name in given if name == one}) < 2 for one in "ab"):
        given.append((user.place[0], "ab"[len(given) % 2]))
        user.answer(given[-1][1])
    assert names(photos) == [name for _, name in given]
    read_points.cache_clear()  # since `label` still runs, in this process
    assert unite.check(photos, settings=SMALL)["problems"] == []


def test_answers_are_changed_undone_and_redone_and_classes_renamed_and_merged(user, photos):
    user.answer("a", "b", "a")
    place = user.place
    user.answer("c")
    user.press("Control", "z")
    assert (names(photos), user.place) == (["a", "b", "a"], place)
    user.press("Control", "Shift", "Z")
    user.click("#recent button:nth-child(3)")
    assert "Change “b”" in user.text("#title")
    user.answer("d")
    assert names(photos) == ["a", "d", "a", "c"]
    for number, new, button in ((1, "e", "Rename"), (3, "E", "Merge into “e”")):
        user.click(f"#classes button:nth-child({number})")
        user.type(new)
        assert user.text("#rename") == button
        user.press("Enter")
    assert names(photos) == ["e", "d", "e", "e"]
    user.press("Control", "z")
    assert names(photos) == ["e", "d", "e", "c"]
    for key in "zzy":
        user.press("Control", key)
    assert names(photos) == ["a", "d", "a", "c"]


def test_it_learns_and_goes_on_to_the_next_rounds(open_tab, photos, monkeypatch):
    monkeypatch.setattr(session, "_ROUND", 6)
    monkeypatch.setattr(session, "_FEW_LEFT", 3)
    monkeypatch.setattr(session, "_FIT_WAIT", 30)
    earlier = [["who", "Class", "x", "y", "image"], ["me", "red", "5", "5", "0 <i>&,.png"]]
    add_line(photos / "points.csv", "\n".join(map(";".join, earlier)))
    with labelling(photos) as address:
        user, given, right = User(open_tab(address)), [], []
        ring, photo = user.box("#ring"), user.box("#photo")
        for axis, side, pixels, at in (("x", "width", 129, 1), ("y", "height", 97, 2)):
            share = (ring[axis] + ring[side] / 2 - photo[axis]) / photo[side]
            assert share * pixels == pytest.approx(user.place[at] + 0.5, abs=0.3)
        for _ in range(16):
            image, x, y = user.place
            given.append(["", name := truth(image, x), str(x), str(y), image])
            if guess := user.see("state.question.guess"):
                right.append(guess == name)
            user.answer(name)
        assert rows(photos, ";") == earlier + given
        assert len({tuple(row[2:]) for row in given}) == 16
        assert sum(right[-6:]) >= 4

        user.wait("document.images.guess.complete && !document.images.guess.hidden")
        left = photo["x"], photo["y"], photo["x"] + photo["width"] / 3, photo["bottom"]
        drawn = Image.open(io.BytesIO(user.tab.screenshot())).convert("RGB").crop(left)
        name, order = truth(user.place[0], 0), list(dict.fromkeys(names(photos)))
        colours = dict(zip(order, class_colours(order), strict=True))
        expected = 0.65 * np.array(COLOURS[name]) + 0.35 * np.array(colours[name])
        assert np.median(drawn, (0, 1)) == pytest.approx(expected, abs=6)
        assert user.see("document.documentElement.scrollWidth <= innerWidth")
    user.tab.keys(("down", "Enter"), ("up", "Enter"))
    user.wait("document.body.innerText.includes('does not answer')")
    user.tab.close()


@pytest.mark.slow("firefox")
def test_two_tabs_clash_and_undo_passes_what_the_other_changed(user, photos, open_tab):
    user.answer("grass")
    other = User(open_tab(user.see("location.href")))
    other.answer("bush")
    user.answer("tree")
    assert "another tab" in user.text("#message")
    assert names(photos) == ["grass", "bush"]
    user.answer("tree")
    assert names(photos) == ["grass", "tree"]

    user.answer("sky")
    other.answer("grass", "")  # Enter alone keeps what the first tab said
    assert names(photos) == ["grass", "tree", "sky"]
    user.answer("__ignore__", "road")  # a name that is refused stays in the box, but selected
    assert names(photos) == ["grass", "tree", "sky", "road"]

    other.reload()
    other.click("#recent button")
    other.answer("path")
    other.tab.close()
    user.press("Control", "z")
    assert "Passed over 1 point" in user.text("#message")
    assert names(photos) == ["grass", "tree", "sky", "path"]
    user.press("Control", "z")
    assert names(photos) == ["grass", "tree", "path"]
    user.press("Control", "y")
    assert sorted(names(photos)) == ["grass", "path", "sky", "tree"]


@pytest.mark.slow("firefox")
def test_an_editor_saves_an_older_copy_and_rows_that_check_refuses(user, photos):
    user.answer("a", "b")
    older = (path := photos / "points.csv").read_text("utf-8-sig")
    user.answer("<b>", "d")
    assert user.box("#lost")["height"] == user.box("#refused")["height"] == 0
    path.write_text(older.replace(",a\n", ",mine\n"), newline="\r\n")
    user.answer("e")
    assert "lost 2 answers, such as “d”" in user.text("#lost")
    user.click("#restore")
    assert names(photos) == ["mine", "b", "e", "<b>", "d"]
    assert user.box("#lost")["height"] == 0

    path.write_text(older + 'gone.png,5,5,typo\n"images/0 <i>&,.png",130,5,typo\ngone.png,6,6,\n')
    user.reload()
    user.click("#forget")
    user.reload()
    assert user.box("#lost")["height"] == 0 < user.box("#refused")["height"]
    assert "2 rows of the file. Line 4: gone.png is no" in user.text("#refused")
    assert "Line 5: x=130, y=5 is outside images/0 <i>&,.png" in user.text("#refused")
    assert user.see("state.n_answers") == 2
    assert "typo" not in user.text("#classes")
    read_points.cache_clear()  # since `label` still runs, in this process
    with pytest.raises(unite.UserError, match=r"2 problems\. .* line 4: gone"):
        unite.check(photos, settings=SMALL)


def answer_truly(user, count, spelled=str):
    """Returns the photos that were asked about."""
    asked = []
    for _ in range(count):
        image, x, _ = user.place
        user.see(f"answer({spelled(truth(image, x))!r})")  # which is quicker than keys
        user.wait()
        asked.append(image)
    return asked


@pytest.mark.slow("firefox")
def test_short_sittings_cover_a_plain_folder_and_lead_to_a_run(open_tab, tmp_path, caplog):
    photos, asked = write_photos(tmp_path / "my photos", 12, folder=""), []
    for count in (2, 5, 6):
        with labelling(photos) as address:
            asked += answer_truly(user := User(open_tab(address)), count, str.title)
            assert f"in {min(len(asked), 12)} of 12 photos" == user.text("#coverage")
            user.tab.close()
        words = shlex.split(caplog.records[-1].getMessage().splitlines()[-1])
        assert words[:3] == ["unite", "label" if count == 2 else "train", str(photos)]
    checked = command("check", *words[2:]).stdout
    counts = re.search(r"(\d+) +(\d+)  Red\n", checked).groups()
    assert sum(map(int, counts)) == names(photos).count("Red")
    command(*words[1:], "--out", run := tmp_path / "run", "--batches", 2, "--batch-size", 2)

    path = photos / "points.csv"
    path.write_text(path.read_text().replace(",Red", ",pink"))
    with labelling(photos, run=run) as address:
        user = User(open_tab(address))
        assert set(user.see("state.question.choices")) == {"pink", "Green", "Blue"}
        user.see("startRenaming('Green')")
        user.answer("blue")
        assert set(user.see("state.question.choices")) == {"pink", "Blue"}
        user.press("Control", "z")
        assert set(user.see("state.question.choices")) == {"pink", "Green", "Blue"}
        user.tab.close()
    assert caplog.records[-1].getMessage().endswith(f"--from {run}")


@pytest.mark.slow("firefox")
def test_a_photo_that_is_added_is_asked_about_once_it_is_whole(user, photos, tmp_path):
    answer_truly(user, 3)
    content = (write_photos(tmp_path / "more", 4) / (name := "images/3 <i>&,.png")).read_bytes()
    (photos / name).write_bytes(content[:60])
    user.wait("busy || act(), state.coverage.includes('of 4 photos')")
    (photos / name).write_bytes(content)
    user.wait(f"busy || act(), state.question.place[0] === {name!r}")
    user.wait()
    answer_truly(user, 1)
    assert user.text("#coverage") == "in 4 of 4 photos"


@pytest.mark.slow("firefox")
def test_it_says_whether_that_is_enough_after_a_restart_too(open_tab, photos, caplog, monkeypatch):
    monkeypatch.setattr(suggest, "_ONE_DRAWN_IN", 2)
    with labelling(photos) as address:
        user = User(open_tab(address))
        user.press(" ")
        user.answer("<b>rare")
        assert "You have given" in user.text("#enough")
        answer_truly(user, 16)
        monkeypatch.setattr(curve, "LEAST_DRAWN", 4)
        answer_truly(user, 1)
        user.tab.close()
    assert 4 <= (n_drawn := (photos / "points.csv").read_text().count(",random")) < 17
    printed = caplog.records[-1].getMessage()
    assert "Answers: 18 in 3 of 3 photos, and 1 skipped." in printed
    with labelling(photos) as address:
        user = User(open_tab(address))
        assert user.text("#count") == "Answers: 18"
        few, accuracy = user.see(
            "[...document.querySelectorAll('#enough div')].map(line => line.textContent)"
        )
        assert "fewer than 10 answers: <b>rare (1), " in few
        assert few in printed
        assert accuracy in printed
        last = user.see("state.curve.at(-1)")
        assert f"{last[1]:.0%} of" in accuracy
        assert n_drawn - int(accuracy.split(" of ")[1].split()[0]) in (0, 1)  # the skipped one
        assert (last[0], user.see("document.querySelectorAll('#curve circle').length")) == (18, 5)
        user.tab.close()


@pytest.mark.slow("firefox")
def test_the_choices_are_in_view_in_half_a_screen(user, photos):
    user.tab.resize(683, 700)
    for warned in (False, True):
        lines = [f'"images/0 <i>&,.png",{n},1,class {n}' for n in range(9)]
        lines += [f"gone{n}.png,1,1,a" for n in range(3) if warned]
        (photos / "points.csv").write_text("\n".join(["image,x,y,class", *lines]))
        user.reload()
        assert user.see("[innerWidth, innerHeight, document.getElementById('lost').hidden]") == [
            683,
            700,
            not warned,
        ]
        for selector in ("#choices button:nth-child(9)", "#close", "#search", "#photo"):
            box = user.box(selector)
            assert 0 <= box["left"] < box["right"] <= 683
            assert 0 <= box["top"] < box["bottom"] <= 700
        user.answer("")
