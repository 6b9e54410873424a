"""The package's logger."""

import logging

logger = logging.getLogger("sentence_transformers.accelerated")
