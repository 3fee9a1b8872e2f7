"""A sweep's draws and statistics on disk or in a bucket. docs/store.md describes the format."""
