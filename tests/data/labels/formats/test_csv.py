import pytest
from samples import Photo, export, photos, put, read, rewrite

from ssd.data.catalog import CROWD
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.errors import UserError


def table(header, row):
    """One table for each split. `row` is formatted with each box's facts."""
    for split in ("train", "val"):
        lines = [header]
        for item in (item for item in photos() if item.split == split):
            put(f"data/{split}/{item.stem}.jpg", item)
            for name, x1, y1, x2, y2 in item.boxes:
                facts = {"x1": x1, "y1": y1, "x2": x2, "y2": y2, "w": x2 - x1, "h": y2 - y1}
                lines.append(row.format(f"{item.stem}.jpg", name, cx=(x1 + x2) / 2, cy=(y1 + y2) / 2, **facts))
        put(f"data/{split}.csv", "\n".join(lines))
    return photos()


@pytest.mark.parametrize(
    ("header", "row", "box_format"),
    [
        ("Label,X Max,X Min,Y Max,Y Min,Image Path", "{1},{x2},{x1},{y2},{y1},C:\\photos\\{0}", "auto"),
        (",image_id,class,x_center,y_center,width,height", "0,{0},{1},{cx},{cy},{w},{h}", "auto"),
        ("file,label,left,top,width,height", "{0},{1},{x1},{y1},{w},{h}", "auto"),
        ("file,label,x,y,w,h", "{0},{1},{cx},{cy},{w},{h}", "cxcywh"),
        ("file,label,bbox", '{0},{1},"[{x1}, {y1}, {x2}, {y2}]"', "auto"),
        ("file,label,x1,y1,x2,y2,note", '{0},{1},{x1},{y1},{x2},{y2},"two\nlines"', "auto"),
        ("sep=;\nMy bees;;\n\nfile;label;x1;y1;x2;y2;;", "{0};{1};{x1},0;{y1};{x2};{y2};;\n;;;;;;;", "auto"),
        ('\ufeff"file"\tlabel\tx1\ty1\tx2\ty2', '"{0}"\t {1} \t{x1}\t{y1}\t{x2}\t{y2}\r', "auto"),
    ],
)
def test_columns_are_found_by_name_as_spreadsheets_save_them(header, row, box_format):
    items = table(header, row)
    assert read(box_format=box_format)[0] == items


@pytest.mark.parametrize(
    ("header", "row", "says"),
    [
        ("file,label,x,y,w,h", "{0},{1},{cx},{cy},{w},{h}", "--box-format xywh.*--box-format cxcywh"),
        ("file,label,class,x1,y1,x2,y2", "{0},{1},a,{x1},{y1},{x2},{y2}", "`label` and `class` could each be"),
        ("file,species,x1,y1,x2,y2", "{0},{1},{x1},{y1},{x2},{y2}", "If `species` does, name it `class`"),
        ("file,label,x1,y1,x2,y2", '{0},{1},{x1}.5,{y1},"1,0{x2}",{y2}', "line 2: 1,070 could be"),
        ("file,label,x1,y1,x2,y2", "{0},{1},{x1},{y1},1,000.5,{y2}", "thousands separator"),
        ("file,label,x1,y1,x2,y2", ",{1},{x1},{y1},{x2},{y2}", "rows name no image"),
    ],
)
def test_doubtful_tables_are_refused(header, row, says):
    table(header, row)
    with pytest.raises(UserError, match=says):
        read()


@pytest.mark.parametrize("has_header", [True, False])
def test_makesense(has_header):
    header = "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height" * has_header
    items = table(header, "{1},{x1},{y1},{w},{h},{0},0,0")
    assert read() == (items, "")


@pytest.mark.parametrize("corners", ["{0},{1},,,{2},{3},,", "{2},{1},{2},{3},{0},{3},{0},{1}", "{0},{1},{2},{3}"])
def test_vertex_ai(corners):
    items, rows = photos(), ["VALIDATE,gs://bees/p11.jpg,,,,,,,,,"]
    items[11].boxes = []
    for item, use in zip(items, ["TRAIN,", "UNASSIGNED,", ",", ""] * 2 + ["validation,"] * 4):
        put(f"data/{item.stem}.jpg", item)
        for name, *box in item.boxes:
            fractions = (value / side for value, side in zip(box, item.size * 2))
            rows.append(f"{use}gs://bees/{item.stem}.jpg,{name},{corners.format(*fractions)}")
    put("data/import.csv", "\n".join(rows))
    assert read() == (items, "")


@pytest.mark.parametrize("cell", ["1,000.5", "1.000,5", "1 000,5", "1'000.5", "1\u202f000.50"])
def test_a_thousands_separator_that_is_no_decimal_mark_is_read(cell):
    put("data/a.jpg", Photo("train", "a", (1200, 20), []))
    put("data/boxes.csv", f'file,label,x1,y1,x2,y2\na.jpg,bee,900,2,"{cell}",9')
    assert read()[0][0].boxes == [("bee", 900, 2, 1000.5, 9)]


def test_a_table_without_classes_has_one():
    table("image,xmin,ymin,xmax,ymax", "{0},{x1},{y1},{x2},{y2}")
    got, problems = read()
    assert got == photos(["object"]) and "without a column of classes" in problems


@pytest.mark.parametrize(
    "row", ["p00.jpg,90,60,bee,1,2,n/a,4", 'p00.jpg,90,60,"bee,1,2', "p00.jpg,90,60,bee,1,5,2,5,30,40", "Total"]
)
def test_a_bad_row_is_left_out_and_named(row):
    items = export("csv")
    rewrite("train/*.csv", lambda text: text.replace("\n", f"\n{row}\n", 1))
    got, problems = read()
    assert got == items and "train/_annotations.csv:2" in problems


def test_a_column_gives_the_splits():
    rows = ["filename,split,class,xmin,ymin,xmax,ymax"]
    for item in photos():
        put(f"data/{item.stem}.jpg", item)
        rows += [",".join(map(str, (item.stem, item.split.upper(), *box))) for box in item.boxes]
    put("data/boxes.csv", "\n".join(rows))
    assert read("data/boxes.csv")[0] == photos()


def test_open_images():
    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf\n"
    rows = [f"{stem},xclick,/m/01,1,0.1,0.5,0.25,0.75,0,{group}\n" for stem, group in zip("aabcdef", "0100000")]
    put("data/train-annotations-bbox.csv", header + "".join(rows))
    put("data/class-descriptions.csv", "/m/02,Wasp\n/m/01,Bee\n")
    put("data/train/a.jpg", photos()[0])
    data = read_dataset(LabelSource("data"))
    train = data.split("train")
    assert train.classes == ("Bee",) and train.boxes.tolist() == [[9, 15, 45, 45]] * 2
    assert (train.kinds == CROWD).tolist() == [False, True] and data.problems[0].places == list("bcdef")


def test_retinanets_table_of_classes_gives_their_order():
    export("csv-retinanet")
    put("data/classes.csv", "bee,2\nżuk,0\nhoney bee,1\n")
    assert read_dataset(LabelSource("data")).split("val").classes == ("żuk", "honey bee", "bee")
