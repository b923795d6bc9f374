"""Options, registries, errors, files and Ray helpers."""
