"""What differs between the libraries, and is the same for all of the models in each."""
