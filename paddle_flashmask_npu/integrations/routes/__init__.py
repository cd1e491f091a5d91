"""The ways in which the libraries' attention layers find their attention function, and how each is led to ours."""
