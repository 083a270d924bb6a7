import sys

import pytest

from edge_tta import InputError, methods
from edge_tta.methods.batched import Descent
from edge_tta.methods.published.tent import Tent


@pytest.mark.parametrize("name", methods.NAMES)
def test_every_name_leads_to_its_method_with_defaults(name):
    method = methods.find(name)
    assert method.name == name
    assert methods.parse_options(method, {}) == method.Options()


def test_a_method_is_found_by_class_by_path_and_in_any_case():
    assert methods.find(Tent) is methods.find("edge_tta.methods.published.tent:Tent") is methods.find(" TENT ") is Tent


def test_a_subclass_does_not_take_its_parents_name():
    assert type("Mine", (Tent,), {}).name == "Mine"


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("tnet", "no method 'tnet'. Choose auto, frozen"),
        ("absent.module:Method", "cannot load.*PYTHONPATH"),
        ("edge_tta.methods.published.tent:Absent", "cannot load"),
        (":", "cannot load"),
        ("pathlib:Path", "not a method"),
        (None, "not a method"),
        (Descent, "must define adapt"),
    ],
)
def test_what_is_not_a_method_is_refused(method, message):
    with pytest.raises(InputError, match=message):
        methods.find(method)


def test_a_method_in_the_working_folder_is_found(tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("from edge_tta.methods.published.tent import Tent\nclass Mine(Tent): pass\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert issubclass(methods.find("beside:Mine"), Tent)
    assert str(tmp_path) not in sys.path


def test_strings_give_the_same_options_as_values():
    surgeon = methods.find("surgeon")
    typed = {"batch-size": " 16", "lr": "2.5e-4", "bits": "2", "selection": "Yes", "layers": "ALL", "optimizer": "none"}
    values = {"batch_size": 16, "lr": 2.5e-4, "bits": 2, "selection": True, "layers": "all", "optimizer": None}
    assert methods.parse_options(surgeon, typed) == methods.parse_options(surgeon, values) == surgeon.Options(**values)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"batchsize": 8}, "no option 'batchsize'. Did you mean batch_size"),
        ({"batch_size": 0}, "whole number, at least 1"),
        ({"batch_size": 2.5}, "whole number"),
        ({"batch_size": True}, "whole number"),
        ({"batch_size": 10**400}, "whole number"),
        ({"lr": "nan"}, "a number"),
        ({"lr": -1}, "at least 0"),
        ({"lr": [1]}, "a number"),
        ({"keep": 0}, "above 0"),
        ({"bits": 3}, "one of 32, 8, 4, 2"),
        ({"optimizer": "lion"}, "one of sgd, adam"),
        ({"selection": "perhaps"}, "true or false"),
    ],
)
def test_a_bad_option_is_refused_with_what_would_do(given, message):
    with pytest.raises(InputError, match=message):
        methods.parse_options(methods.find("surgeon"), given)
