"""Actions on Dask workers. Dask carries requests and replies; all files go through the shared cache."""
