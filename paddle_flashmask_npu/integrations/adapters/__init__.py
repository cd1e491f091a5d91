"""How each library's attention layers and loss are made to call ours. It is the same for all of its models."""
