"""What training saves: checkpoints, the best model and its model card."""
