"""The resumable `.npy` file that `output_path` names."""
