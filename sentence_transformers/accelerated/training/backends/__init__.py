"""Where the weights and the optimizer's state live: on every rank, or in shards."""
