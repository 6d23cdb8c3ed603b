"""The C++ back end. The build imports this package without torch, so it imports nothing."""
