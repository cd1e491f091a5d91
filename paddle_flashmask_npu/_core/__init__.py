"""What every layer needs: checks of arguments, array and tensor helpers, and row moves."""
