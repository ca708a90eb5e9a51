"""The public Python API, on which the server, the command line and batch files are built too."""
