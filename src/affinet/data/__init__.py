"""Image files, data set readers and benchmark generators."""
