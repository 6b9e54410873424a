# isort: skip_file  (moved)
from .compat.distributed import collective_entry_points  # noqa: F401  (moved)
from .compat.hf_transformers import commit_hash as hub_revision  # noqa: F401  (moved)
from .compat.torch_modules import hook_tables, hook_tables_of  # noqa: F401  (moved)
