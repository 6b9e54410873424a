"""Running a model faster without changing its results. Add support for an architecture in `architectures`."""
