"""The labelling page, with real key events in Chromium and in Firefox."""

import io
import threading
import time

import numpy as np
import pytest
from PIL import Image

import unite
from tests.support.browsers import tabs_of
from tests.support.datasets import add_line
from tests.support.labelling import COLOURS, SMALL, labelling, rows, truth, write_photos
from unite.data.points.table import parse_points, read_points
from unite.labelling import session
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


@pytest.fixture
def short_rounds(monkeypatch):
    """A round asks about one photo after another, so a short one soon reaches the second."""
    monkeypatch.setattr(session, "_ROUND", 15)
    monkeypatch.setattr(session, "_FEW_LEFT", 3)


@pytest.mark.slow("firefox")
@pytest.mark.usefixtures("short_rounds")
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
    while len({image for image, _ in given}) < 2 or len({name for _, name in given}) < 2:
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
        assert f"right in {sum(right)} of the last {len(right)}." in user.text("#rate")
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
