"""`help()` is enough to use a public name: it covers every argument, and its example runs."""

import doctest
import inspect
import re

import pytest

import gmbm_utils
from gmbm_utils.study.report.reference import public_names
from gmbm_utils.tools.data.request import Reading, ReadingOptions

PUBLIC = public_names()
RESULTS = {"Audit", "Discovery", "Fitted", "Repaired", "Tagged", "InputError", "TrainingError"}


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in RESULTS])
def test_every_parameter_is_described(name):
    entries = re.findall(r"^([\w, ]+) : ", inspect.getdoc(PUBLIC[name]), re.M)
    described = {each for entry in entries for each in entry.split(", ")}
    parameters = inspect.signature(PUBLIC[name]).parameters.values()
    assert {x.name for x in parameters if x.kind is not x.VAR_KEYWORD} <= described


@pytest.mark.parametrize("name", [name for name in PUBLIC if not inspect.isclass(PUBLIC[name])])
def test_a_functions_result_is_described(name):
    assert "\nReturns\n" in inspect.getdoc(PUBLIC[name])


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch, own_registries, request):
    monkeypatch.chdir(tmp_path)
    if name in ("tag", "Tagged"):
        monkeypatch.setenv("GMBM_TEXT_MODEL", request.getfixturevalue("siglip"))
    names = {full.rpartition(".")[2]: value for full, value in PUBLIC.items()}
    names["__name__"] = "__main__"
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, "", 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


def test_editors_see_every_option_of_reading():
    assert set(ReadingOptions.__annotations__) == set(Reading.__annotations__) - {"separator"}


def test_the_package_lists_its_public_names():
    assert set(gmbm_utils.__all__) <= set(dir(gmbm_utils))
