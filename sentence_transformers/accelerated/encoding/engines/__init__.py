"""What turns windows of texts into vectors: this process, a pool of workers, or a launcher's ranks."""
