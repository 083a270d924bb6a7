import pytest
from PIL import Image

from edge_tta import InputError
from edge_tta.io import tables

NAMES = ("cat", "great white shark, man-eater", "chien é")


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.fixture
def folder(tmp_path):
    for name in ("cat/1.jpg", "chien_é/2 b.PNG", "man-eater/3.jpg"):
        (tmp_path / name).parent.mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat\ngreat white shark, man-eater\nchien é"),
        ("a.TXT", "\ufeffcat \r\ngreat white shark, man-eater\r\nchien é\r\n\r\n"),
        ("a.txt", "cat\rgreat white shark, man-eater\rchien é\r"),
        ("a.txt", "0 cat\n1 great white shark, man-eater\n2 chien é\n"),
        ("a.txt", "0 cat\n2 chien é\n1 great white shark, man-eater\n"),
        ("a.txt", "3: chien é\n1: cat\n2: great white shark, man-eater\n"),
        ("a.txt", '"cat"\n"great white shark, man-eater"\n"chien é"\n'),
        ("a.csv", 'cat\n"great white shark, man-eater"\nchien é\n'),
        ("a.csv", 'Label\ncat\n"great white shark, man-eater"\nchien é\n'),
        ("a.csv", "sep=;\nMy classes;\n\nID;Name\n2;chien é\n0;cat\n1;great white shark, man-eater\n;\n"),
        ("a.csv", "label\ncat\ngreat white shark, man-eater\nchien\u00a0é\n"),
        ("a.tsv", "1\tcat\n2\tgreat white shark, man-eater\n3\tchien é\n"),
        ("a.json", '["cat", "great white shark, man-eater", "chien é"]'),
        ("a.json", '{"id2label": {"2": "chien é", "0": "cat", "1": "great white shark, man-eater"}}'),
    ],
)
def test_class_names_read_the_same_however_they_were_saved(tmp_path, name, text):
    assert tables.read_labels(saved(tmp_path, name, text)) == NAMES


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "\n\n", "no class names"),
        ("a.txt", "0 cat\n2 dog\n", "each once"),
        ("a.csv", "0,cat\n2,dog\n", "each once"),
        ("a.csv", "cat,chat\ndog,chien\n", "which column"),
        ("a.json", "[1, 2", "not JSON"),
        ("a.json", '{"cat": 0}', "each once"),
    ],
)
def test_class_names_that_are_ambiguous_are_refused(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        tables.read_labels(saved(tmp_path, name, text))


@pytest.mark.parametrize("names", [("50 km/h", "30 km/h"), ("1 euro", "2 euro"), ("7", "3")])
def test_a_number_that_is_part_of_a_name_stays(tmp_path, names):
    assert tables.read_labels(saved(tmp_path, "a.txt", "\n".join(names))) == names


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_in_another_encoding_is_refused_with_the_mend(tmp_path, encoding):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        tables.read_labels(saved(tmp_path, "a.txt", "cat\nchien é" if encoding == "cp1252" else "cat\ndog", encoding))


@pytest.mark.parametrize(
    "text",
    [
        "file,label\ncat/1.jpg,0\nchien_é/2 b.PNG,2\n",
        "cat/1.jpg,0\nchien_é/2 b.PNG,2",
        '\ufeff"File";"Label"\r\n"cat\\1.jpg";"0,0"\r\n;\r\n"chien_é\\2 b.PNG";"2,0"\r\n',
        "Test set\n\n,label,note,file\n0,Cat,,cat/1.jpg\n1, chien é ,blurred,chien_é/2 b.PNG\n",
        "file\tlabel\ncat/1.jpg\t0.0\nchien_é/2 b.PNG\t2.0\n",
    ],
)
def test_a_labelled_list_reads_the_same_however_it_was_saved(folder, text):
    dataset = tables.read_dataset(saved(folder, "list.csv", text), NAMES)
    assert dataset == ([folder / "cat/1.jpg", folder / "chien_é/2 b.PNG"], [0, 2], None)


@pytest.mark.parametrize(
    ("row", "cause"),
    [("cat/9.jpg,0", "line 3: there is no file"), ("cat/1.jpg,3", "line 3: '3'"), ("cat/1.jpg,", "line 3: ''")],
)
def test_a_bad_row_is_named_by_its_line(folder, row, cause):
    with pytest.raises(InputError, match=cause):
        tables.read_dataset(saved(folder, "list.csv", f"file,label\ncat/1.jpg,0\n{row}\n"), NAMES)


def test_a_second_column_of_images_holds_masks(folder):
    dataset = tables.read_dataset(saved(folder, "pairs.csv", "image,mask,split\ncat/1.jpg,chien_é/2 b.PNG,test\n"))
    assert dataset == ([folder / "cat/1.jpg"], None, [folder / "chien_é/2 b.PNG"])


def test_folders_named_for_classes_label_their_images(folder):
    assert tables.read_dataset(folder, NAMES).labels == [0, 2, 1]
    assert tables.read_dataset(folder, ("cat", "dog")).labels is None
