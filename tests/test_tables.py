"""Labels in a CSV, as spreadsheets save it."""

from pathlib import Path

import numpy as np
import pytest
from photos import make_table

from archdsl import ArchError
from archdsl.data.catalog import open_data
from archdsl.data.splits import for_training
from archdsl.data.survey import surveyed
from archdsl.ir.recipe import Recipe


def read(text, **options):
    Path("in").mkdir(exist_ok=True)
    for name in "abc":
        Path(f"in/{name}.png").touch()
    Path("labels.csv").write_text(text, encoding="utf-8", newline="")
    return open_data("labels.csv", **options)


def column(*cells, delimiter=",", **options):
    rows = [f'in/{name}.png{delimiter}"{cell}"' for name, cell in zip("abc", cells, strict=True)]
    return read("\n".join([f"image{delimiter}y", *rows]), **options)


@pytest.mark.parametrize(
    "text",
    [
        "image,mass\nin/a.png,1234.5\nin/b.png,-0.25\n",
        "\ufeffimage;mass\r\nin\\a.png;1234,5\r\n;\r\n\r\nin\\b.png;-0,25\r\n;;\r\n",
        "sep=;\nmass;image\n1.234,5;in/a.png\n\u22120,25;in/b.png",
        'Weighings, 2024\n\nimage,mass,\n"in/a.png","1,234.50",\n in/b.png , -.25 ,\nMeasured twice,,',
        "Weighings\t\nimage\tmass\nin/a.png\t1 234,5\nimage\tmass\nin/b.png\t-2,5E-1\nTotal\t1234,25",
        ",id,image,mass\r0,7,./in/a.png,1.2345e3\r1,8,in/b.png,-0.250",
    ],
)
def test_every_form_gives_the_same_numbers(text):
    data = read(text)
    assert (data.task, data.classes) == ("regression", ["mass"])
    assert data.splits["train"].names(data.root) == ["in/a.png", "in/b.png"]
    assert data.splits["train"].labels.tolist() == [[1234.5], [-0.25]]


@pytest.mark.parametrize(
    ("cells", "task", "found", "classes", "labels"),
    [
        (["dog", " cat", "dog"], "auto", "classification", ["cat", "dog"], [1, 0, 1]),
        (["1", "0", "1"], "auto", "classification", ["0", "1"], [1, 0, 1]),
        (["10", "2.0", "2"], "classification", "classification", ["2", "10"], [1, 0, 0]),
        (["10", "2", "2"], "regression", "regression", ["y"], [[10], [2], [2]]),
        (["cat; dog", "", "dog"], "auto", "multilabel", ["cat", "dog"], [[1, 1], [0, 0], [0, 1]]),
        (["['cat', 'dog']", "[]", "['dog']"], "auto", "multilabel", ["cat", "dog"], [[1, 1], [0, 0], [0, 1]]),
        (["cat dog", "cat", "dog"], "multilabel", "multilabel", ["cat", "dog"], [[1, 1], [1, 0], [0, 1]]),
        (["1,250", "0,5", "2"], "auto", "regression", ["y"], [[1.25], [0.5], [2]]),
        (["1,250", "0.5", "2"], "auto", "regression", ["y"], [[1250], [0.5], [2]]),
    ],
)
def test_one_column(cells, task, found, classes, labels):
    data = column(*cells, task=task)
    assert (data.task, data.classes, data.splits["train"].labels.tolist()) == (found, classes, labels)


@pytest.mark.parametrize("header", ["image,animal,Remarks", "image,label,width"])
def test_a_column_that_holds_no_labels_is_named(header):
    data = read(f"{header}\nin/a.png,cat,3.5\nin/b.png,dog,")
    assert (data.classes, data.warnings) == (["cat", "dog"], (f"left out the columns {header.split(',')[2]!r}",))


def test_columns_of_flags_with_a_split():
    text = "File,cat,dog,Split,camera\nin/a.png,1,FALSE,Train,x\nin/b.png,0,TRUE,valid,y\nin/c.png,1,FALSE,train,z"
    with pytest.raises(ArchError, match=r"train.targets"):
        read(text)
    data = read(text, targets=("dog", "cat"))
    assert (data.task, data.splits["train"].labels.tolist()) == ("multilabel", [[0, 1], [0, 1]])
    assert read(text, targets=("cat", "dog"), task="classification").splits["val"].labels.tolist() == [1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["3", "1", "2"], "may be classes or amounts"),
        (["1,250", "2,500", "3"], "line 2: '1,250'.* two ways"),
        (["1.5", "12 kg", "2.5"], "line 3: '12 kg'"),
        (["15%", "12%", "3%"], "not a number"),
        (["1.5", "", "N/A"], "line 3: in/b.png has no value under 'y', nor on lines 4"),
        (["cat", "dog", "#N/A"], "line 4: in/c.png has no value"),
        (["cat", "Cat", "dog"], "also spelt"),
        (["cat", "cat.", "dog"], "also spelt"),
        (["cat dog", "cat", "dog"], "names of classes or lists of tags"),
        (["tench, Tinca", "goldfish", "shark"], "names of classes or lists of tags"),
    ],
)
def test_an_ambiguous_or_missing_label_gets_a_message(cells, message):
    with pytest.raises(ArchError, match=message):
        column(*cells)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,y\nin/a.png,cat\nin/d.png,dog", r"missing: in/d.png \(line 3\)"),
        ("image,y\n,cat\nin/a.png,dog", "line 2: the row names no image"),
        ("image,y\nin/a.png,cat\nin/b.png", "line 3: in/b.png has no value"),
        ("image,y\nin/a.png,cat\nin/b,dog", r"missing: in/b \(line 3\)"),
        ("image,y\nin/a.png,1,5\nin/b.png,2", "line 2: there are more cells"),
        ("in/a.png,cat\nin/b.png,dog", "no header"),
        ("image,a,b\nin/a.png,1.0E+00,0\nin/b.png,0,1?\nin/c.png,0,1", "line 3: '1.', under 'b', is not 0 or 1"),
        ("image,y\nin/a.png,cat\nin/a.png,dog", "another label on line 2"),
        ("image,y,split\nin/a.png,cat,train\nin/b.png,dog,tset", "line 3: 'tset' is not a split"),
        ("image,y,split,group\nin/a.png,cat,train,p\nin/b.png,dog,test,p", "the group 'p' is in test"),
    ],
)
def test_a_faulty_row_is_named(text, message):
    with pytest.raises(ArchError, match=message):
        read(text)


@pytest.mark.parametrize("label", ["{}.5", "class{}"])
def test_a_group_stays_in_one_split(label):
    path = make_table(Path("set"), "regression")
    path.write_text(
        "\n".join(["image,y,group", *(f"images/{n}.png,{label.format(n % 3)},p{n // 6}" for n in range(60))])
    )
    whole = surveyed(open_data(path))
    for seed in range(4):
        groups = [np.unique(own.groups) for own in for_training(whole, Recipe(validation=0.2), seed).splits.values()]
        assert sorted(map(len, groups)) == [2, 2, 6]
