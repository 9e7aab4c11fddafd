"""Speed and size, beside other libraries: `make bench`."""
