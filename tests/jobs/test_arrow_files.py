import pyarrow as pa
from sentence_transformers.accelerated.jobs.arrow_files import read_arrow_rows, write_arrow_rows


def test_an_arrow_file_that_has_the_rows_is_not_replaced(tmp_path):
    path = tmp_path / "rows.arrow"

    def write_and_get_inode(value):
        write_arrow_rows(path, [(value,)], pa.schema({"a": "int64"}))
        assert list(read_arrow_rows(path)) == [{"a": value}]
        return path.stat().st_ino

    first = write_and_get_inode(1)
    assert write_and_get_inode(1) == first
    assert write_and_get_inode(2) != first
