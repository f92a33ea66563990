import pytest
from samples import export, photos, read, rewrite

from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.errors import UserError


def with_shape(shape):
    export("cvat")
    rewrite("*.xml", lambda text: text.replace("</image>", f"{shape}</image>", 1))
    got, problems = read()
    return [box[1:] for box in got[0].boxes[1:]], problems


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ('<box label="bee" xtl="10" ytl="25" xbr="40" ybr="35" rotation="90.00"/>', (20, 15, 30, 45)),
        ('<polygon label="bee" points="10.5,20;30,25;15,40"/>', (10.5, 20, 30, 40)),
        ('<ellipse label="bee" cx="30" cy="30" rx="20" ry="5" rotation="270"/>', (25, 10, 35, 50)),
        ('<mask label="bee" rle="0, 200" left="10" top="20" width="20" height="10"/>', (10, 20, 30, 30)),
    ],
)
def test_shapes_become_their_bounds(shape, box):
    assert with_shape(shape)[0] == [box]


@pytest.mark.parametrize(
    ("other", "boxes"),
    [
        ('label="bee" group_id="3"', [(10, 20, 50, 45)]),
        ('label="żuk" group_id="3"', [(10, 20, 30, 40), (40, 25, 50, 45)]),
        ('label="bee" group_id="4"', [(10, 20, 30, 40), (40, 25, 50, 45)]),
    ],
)
def test_grouped_shapes_of_one_class_are_one_object(other, boxes):
    polygon = '<polygon label="bee" group_id="3" points="10,20;30,25;15,40"/>'
    assert with_shape(f'{polygon}<box {other} xtl="40" ytl="25" xbr="50" ybr="45"/>')[0] == boxes


def test_shapes_without_a_box_are_left_out_and_named():
    boxes, problems = with_shape('<tag label="day"/><points label="eye" points="3,4"/><box label="bee" xtl="3"/>')
    assert boxes == [] and "cuboids (1), left out: p00.jpg" in problems and "finite numbers (1)" in problems


def test_classes_keep_the_order_of_the_task():
    export("cvat")
    kinds = {"żuk": "rectangle", "day": "tag", "wasp": "any"}
    listed = "".join(f"<label><name>{name}</name><type>{kind}</type></label>" for name, kind in kinds.items())
    rewrite("*.xml", lambda text: text.replace("<meta>", f"<meta><task><labels>{listed}</labels></task>"))
    assert read_dataset(LabelSource("data/annotations.xml")).split("val").classes == ("żuk", "wasp", "bee", "honey bee")


def test_subsets_may_use_the_same_names():
    items = photos()
    for own, other in zip(items[8:], items):
        own.stem = other.stem
    export("cvat", items)
    assert read()[0] == sorted(items, key=lambda item: item.stem)


@pytest.mark.parametrize(
    ("declared", "saved"), [("utf-16", "utf-8"), ("utf-8", "utf-16"), ("iso-8859-2", "iso-8859-2")]
)
def test_encodings(declared, saved):
    items = export("cvat")
    rewrite("*.xml", lambda text: text.replace("utf-8", declared).encode(saved))
    assert read()[0] == items


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("</meta>", '</meta><track id="0" label="bee"></track>', "CVAT for video"),
        ("</annotations>", "", "not valid XML"),
        ("<annotations>", '<!DOCTYPE a [<!ENTITY x SYSTEM "file:secret.txt">]><annotations>', "entities"),
    ],
)
def test_refusals(old, new, says):
    export("cvat")
    rewrite("*.xml", lambda text: text.replace(old, new))
    with pytest.raises(UserError, match=rf"annotations\.xml.*{says}"):
        read()
