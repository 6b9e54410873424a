from .batches import Batching  # noqa: F401  (moved)
from .dataloaders.batch_samplers import is_upstreams  # noqa: F401  (moved)
from .dataloaders.opening import raw, rebuilt  # noqa: F401  (moved)
