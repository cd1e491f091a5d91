"""What single models need beyond their library's usual hooks: a module for each library, a function for each fault."""
