"""Copies the files that manifests name from a model hub to S3 or a folder. It imports nothing from the library."""
