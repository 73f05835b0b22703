"""One module for each subcommand of `hydralm`."""
