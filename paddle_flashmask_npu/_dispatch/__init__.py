"""The one way from a public attention call to a backend: prepare the arguments, then run them under autograd."""
