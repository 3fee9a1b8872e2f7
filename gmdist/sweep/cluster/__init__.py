"""Where a sweep runs: starting or joining a Dask cluster, and giving it tasks."""
