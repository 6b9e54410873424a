from ..mining.conftest import one_worker, saved_teacher, teacher

__all__ = ["one_worker", "saved_teacher", "teacher"]
