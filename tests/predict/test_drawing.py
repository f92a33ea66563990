"""Labels stay off each other and off the objects. The checks count pixels, and share no arithmetic with the layout."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor

from ssd.predict.drawing import Mark, class_colour, draw_marks, place_tags, visible_marks
from ssd.report.page import Picture

SIZE = 320, 240


def crowd(seed, count):
    random = np.random.default_rng(seed)
    low = random.integers(-20, SIZE, (count, 2))
    boxes = np.concatenate([low, low + random.integers(3, 90, (count, 2))], axis=1)
    return [Mark(box, at % 3 + 1, f"fish {at}") for at, box in enumerate(boxes.tolist())]


def tags_of(marks, size=SIZE, largest_font=14):
    return place_tags(visible_marks(marks, size), size, largest_font, lambda text, font: 0.6 * font * len(text))


@given(st.integers(0, 1000), st.integers(0, 80))
def test_labels_touch_their_box_and_cover_no_label_and_at_most_a_quarter_of_any_box(seed, count):
    marks = visible_marks(crowd(seed, count), SIZE)
    boxes = {mark.text: np.array(mark.box, int) for mark in marks}
    layers = np.zeros(SIZE[::-1], int)
    for (left, top, right, bottom), _, text, _ in tags_of(marks):
        assert 0 <= left < right <= SIZE[0] and 0 <= top < bottom <= SIZE[1]
        x1, y1, x2, y2 = boxes[text]
        assert left <= x2 and right >= x1 and top <= y2 and bottom >= y1
        layers[top:bottom, left:right] += 1
    assert layers.max() <= 1 and layers.any() == bool(marks)
    for x1, y1, x2, y2 in boxes.values():
        assert layers[y1:y2, x1:x2].sum() <= (x2 - x1) * (y2 - y1) / 4


def test_with_room_every_box_gets_a_label_outside_it_in_a_size_that_suits_it():
    small, large = tags_of([Mark((50, 50, 70, 70), 1, "a"), Mark((900, 900, 1300, 1300), 1, "b")], (2000, 2000), 40)
    assert (small.box[3], small.font_size, large.box[3], large.font_size) == (50, 10, 900, 40)


def test_a_label_moves_off_the_neighbour_above():
    lower = tags_of([Mark((100, 100, 160, 130), 1, "lower"), Mark((90, 60, 170, 99), 1, "upper")])[0]
    assert lower.box[1] == 130


def test_each_class_gets_a_label_before_any_gets_a_second():
    marks = [Mark((100, 100, 120, 120), 1, "common")] * 50 + [Mark((100, 100, 120, 120), 2, "rare")]
    texts = [tag.text for tag in tags_of(marks)]
    assert "rare" in texts and len(texts) < 10


def test_a_dense_grid_keeps_its_objects_visible_and_every_box_is_drawn():
    corners = [(x, y) for x in range(0, 640, 16) for y in range(0, 480, 16)]
    picture = Image.new("RGB", (640, 480), "navy")
    draw_marks(picture, [Mark((x, y, x + 14, y + 14), 1, "cell 0.93") for x, y in corners])
    pixels = np.asarray(picture)
    for x, y in corners:
        assert (pixels[y + 1 : y + 14, x + 1 : x + 14] == ImageColor.getrgb("navy")).all(axis=2).mean() > 0.7
        assert (pixels[y : y + 15, x : x + 15] == ImageColor.getrgb(class_colour(1))).all(axis=2).sum() >= 14


def test_odd_marks_are_drawn_or_passed_over():
    boxes = [(np.nan, 0, 9, 9), (-50, -50, -9, -9), (400, 9, 500, 20), (30, 30, 20, 20)]
    picture = Image.new("RGB", SIZE)
    draw_marks(picture, [Mark(box, 1, "unseen") for box in boxes])
    draw_marks(picture, [])
    assert picture.getbbox() is None
    marks = [Mark((5, 50, 5, 50), 1, "two\nlines"), Mark((-np.inf, 99, np.inf, 200), 2, "long " * 99 + "0.50")]
    draw_marks(picture, marks)
    assert picture.getbbox()[::2] == (0, SIZE[0])
    assert [tag.text[-9:] for tag in tags_of(marks)] == ["two lines", "long 0.50"]
    draw_marks(dot := Image.new("RGB", (1, 1)), [*marks, Mark((0, 0, 1, 1), 1, "a")])
    assert dot.getbbox()


def test_a_reports_picture_has_the_same_layout_at_any_resolution():
    marks = crowd(0, 30)
    larger = [mark._replace(box=[8 * x for x in mark.box]) for mark in marks]
    assert Picture("", SIZE, marks).layout() == Picture("", (8 * SIZE[0], 8 * SIZE[1]), larger).layout()
