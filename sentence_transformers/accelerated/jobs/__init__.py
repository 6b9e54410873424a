"""What `encode`, `mine` and `train` share: the job context, the work folder and model loading."""
