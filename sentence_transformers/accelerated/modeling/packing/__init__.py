"""Running a padded batch without its padding: sequence packing, micro-batches and their attention."""
