import pytest
from sentence_transformers.accelerated.utils.stored_format import StoredFormat


def noting(step):
    return lambda content: {"steps": [*content["steps"], step]}


FORMAT = StoredFormat("example", 4, {3: noting(3), 1: noting(1)})


@pytest.mark.parametrize(("version", "steps"), [(1, [1, 3]), (2, [3]), (3, [3]), (4, [])])
def test_migrations_run_in_order_from_the_stored_version(version, steps):
    assert FORMAT.migrate({"steps": []}, version, "file") == {"steps": steps}


def test_a_later_version_is_refused():
    with pytest.raises(ValueError, match=r"file has format 5, and this release reads up to 4\. Upgrade"):
        FORMAT.migrate({}, 5, "file")


def test_the_header_marks_the_format():
    assert FORMAT.header() == {"format": "sentence-transformers-accelerated example", "version": 4}
    assert FORMAT.is_format_of(FORMAT.header() | {"version": 1})
    assert not FORMAT.is_format_of(StoredFormat("other", 4).header())
    assert not FORMAT.is_format_of([])
