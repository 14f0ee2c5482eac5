"""What any job needs of the machine: files, caches, progress, devices and Dask workers."""
