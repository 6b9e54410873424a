"""The source tree stays easy to survey, and the tests mirror it."""

from .support.ranks import ROOT

SOURCE = ROOT / "sentence_transformers" / "accelerated"
TESTS = ROOT / "tests"


def packages(root):
    return [path.parent for path in root.rglob("__init__.py")]


def test_no_package_holds_over_16_files():
    sizes = {str(folder): len(list(folder.glob("*.py"))) for folder in packages(SOURCE)}
    assert len(sizes) > 10
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_every_folder_of_tests_is_named_for_a_package():
    in_source = {folder.relative_to(SOURCE).as_posix() for folder in packages(SOURCE)}
    in_tests = {folder.relative_to(TESTS).as_posix() for folder in packages(TESTS)}
    assert {name.split("/")[0] for name in in_tests - in_source} == {"gpu", "support"}
