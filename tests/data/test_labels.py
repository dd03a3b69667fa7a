import json

import pytest

from htpflow.data.labels import Image, Text, folder_classes, read_labels
from htpflow.errors import InputError

ROWS = [("a.png", 2, "sea lion"), ("my b.png", 0, "cat"), ("c.jpg", 1, "dog"), ("d.png", 2, "sea lion")]
FLAT = [name for name, _, _ in ROWS]
NAMES = ["dog", "sea lion", "hen", "cat"]
SYNSETS = ["n00000004", "n00000003", "n00000002", "n00000001"]
NESTED = ["cat/1.png", "dog/1.png", "sea_lion/2.png"]


def read(text, images, name="labels.txt", classes=None):
    images = [Image(f"val/{each}", each) for each in images]
    return read_labels(Text(name, text), images, classes and Text("classes.txt", classes))


def table(form, header=None):
    lines = [
        form.format(file=file, stem=file[:-4], index=index, name=name, row=row)
        for row, (file, index, name) in enumerate(ROWS)
    ]
    return "\r\n".join([header, *lines] if header else lines) + "\r\n"


@pytest.mark.parametrize("separator", ["\t", ",", ";", " ", ", ", " | "])
@pytest.mark.parametrize("header", [None, "image{}label", "Datei{}Klasse"])
def test_any_separator_order_quoting_and_header_read_alike(separator, header):
    for cells in (
        ("{file}", "{index}"),
        ('"{file}"', '"{index}"'),
        ("{file}", "{name}"),
        ("{stem}", "{index}"),
    ):
        text = table(separator.join(cells), header and header.format(separator))
        assert read(text, FLAT)["indices"] == [2, 0, 1, 2], text
    turned = header and separator.join(header.split("{}")[::-1])
    assert read(table(f"{{index}}{separator}{{file}}", turned), FLAT)["indices"] == [2, 0, 1, 2]


@pytest.mark.parametrize(
    "text",
    [
        table("{row},{file},{index}", ",file,label"),
        table("{row},{file},{index}"),
        table("{row},{file},{name}"),
        table("{file},640,48{row},{name},val", "filename,width,height,class,split"),
        table("{file},{name},{index},0.9{row},val"),
        table("{file},{index},{name}", "image_path,Class ID,Class Name"),
        table("{file};{index},00;;", "sep=;\r\nValidation set;;;\r\n;;;\r\nFile;Label;;") + "Total;4;;",
        table("C:\\data\\val\\{file},{index}.0"),
        table("./{file}: {index}"),
        table("{file} {index}.000000e+00"),
        table("{stem},val,{index}", "id,split,label"),
        table("val/{file} {index}") + table("train/{file} 7"),
        json.dumps({file: index for file, index, _ in ROWS}),
        json.dumps({"labels": [[file, name] for file, _, name in ROWS]}),
        json.dumps([{"id": 9, "file_name": file, "label": index} for file, index, _ in ROWS]),
    ],
    ids=lambda text: text[:30],
)
def test_a_table_of_images_gives_their_classes(text):
    assert read(text, FLAT)["indices"] == [2, 0, 1, 2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(NAMES)),
        ("a.txt", "\n".join(["class", *NAMES])),
        ("a.txt", "\n".join(f"{name.title()}, a synonym" for name in NAMES)),
        ("a.txt", "\n".join(f"{at} {name}" for at, name in enumerate(NAMES))),
        ("a.txt", "\n".join(f"{name} {NAMES.index(name)}" for name in sorted(NAMES))),
        ("a.txt", "{" + ",\n ".join(f"{at}: '{name}, a synonym'" for at, name in enumerate(NAMES)) + "}"),
        ("a.tsv", "name\tcount\tid\n" + "\n".join(f"{name}\t50\t{at}" for at, name in enumerate(NAMES))),
        ("a.csv", '```\ndog,"it\nbarks"\nsea lion,\nhen,\ncat,\n```'),
        ("a.json", json.dumps(NAMES)),
        ("a.json", json.dumps({at: [SYNSETS[at], name] for at, name in enumerate(NAMES)})),
        ("config.json", json.dumps({"depth": 3, "id2label": dict(reversed(list(enumerate(NAMES))))})),
        ("a.jsonl", "\n".join(json.dumps({"id": at, "name": name}) for at, name in enumerate(NAMES))),
        ("data.yaml", "nc: 4\nnames: [dog, sea lion, no, cat]"),
    ],
    ids=lambda text: text[:30],
)
def test_a_list_of_classes_numbers_the_folders(name, text):
    assert read(text, NESTED, name)["indices"] == [3, 0, 1]


@pytest.mark.parametrize("form", ["{1}\t{2}", "{1} {2}, a synonym", '{1},"{2}"', "{0} {1} {2}", "{1};{0}"])
def test_synsets_name_folders(form):
    text = "\n".join(form.format(at, SYNSETS[at], name) for at, name in enumerate(NAMES))
    assert read(text, ["n00000001/0.png", "n00000003/1.png"])["indices"] == [3, 1]


def test_names_are_numbered_by_a_list_of_classes_or_else_in_sorted_order():
    text = table("{file},{name}") + "elsewhere.png,ant"
    assert read(text, FLAT) == {"indices": [3, 1, 2, 3], "count": 4}
    assert read(text, FLAT, classes="\n".join(NAMES))["indices"] == [1, 3, 0, 1]
    boxes = "ImageId,PredictionString\na,n00000001 1 2 3 4\nb,n00000004 5 6 7 8"
    assert read(boxes, ["a.JPEG", "b.JPEG"], classes="\n".join(SYNSETS))["indices"] == [3, 0]


@pytest.mark.parametrize(
    ("images", "message"),
    [(NESTED, "no row gives a class for cat/1"), (["1.png", "2.png"], "list of classes")],
)
def test_an_image_named_by_a_number_is_not_taken_for_that_class(images, message):
    with pytest.raises(InputError, match=message):
        read("0 hen\n1 dog\n2 sea lion", images)


def test_accents_match_however_they_are_stored():
    assert read("cafe\u0301.png 1\nbär 2", ["café.png", "ba\u0308r/a.png"])["indices"] == [1, 2]


def test_images_of_one_name_in_two_folders_stay_apart():
    assert read("dog/1.png 5\ncat/1.png 6\n2.png 7", NESTED)["indices"] == [6, 5, 7]
    with pytest.raises(InputError, match=r"no row gives a class for cat/1\.png"):
        read("dog/1.png 5\n2.png 7", NESTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("{file},{index},640"), "line 1: the class of a.png may be '2' or '640'. Add a header"),
        (table("{file},{name},224"), "may be 'sea lion' or '224'"),
        (table("{file},{index}") + "a.png,1", "line 1 and line 5 give a.png different classes"),
        (table("{file},{index}").replace(",1", ",l"), "line 3: 'l' is not a class index"),
        (table("{file},{index}").replace(",1", ",-1"), "'-1' is not a class index"),
        (table("{file},{name}").replace("dog", ""), "line 3 gives no class for c.jpg"),
        (table("{file},{index}.000", "file,label"), "'2.000' is not a class index"),
        (table("{file}"), "line 1 has no class"),
        (table("{index}"), "no row gives a class for a.png"),
        ("", "no row gives a class"),
        ("PK\3\4\0\0", "not a text file. Save it as CSV"),
        ('{"a.png": 1', "damaged JSON"),
    ],
    ids=lambda text: text[:30],
)
def test_a_table_that_could_be_misread_is_refused(text, message):
    with pytest.raises(InputError, match=rf"^labels\.txt: .*{message}"):
        read(text, FLAT)


@pytest.mark.parametrize(
    ("names", "indices"),
    [(["b/1", "a/1"], [1, 0]), (["10/1", "9/1"], [10, 9]), (["a/1", "1"], [None] * 2), (["a/1"], [None])],
)
def test_folders_are_classes(names, indices):
    assert folder_classes([Image(name, name) for name in names])["indices"] == indices
