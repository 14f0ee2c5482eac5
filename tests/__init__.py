"""A regular package, so that one that a dependency installs under this name cannot shadow it."""
