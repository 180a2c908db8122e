"""Tar, Parquet and Arrow shards, read by random access: each image is a range of bytes in some file."""
