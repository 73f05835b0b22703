"""One module for each subcommand of `hydralm`.

PyTorch takes seconds to import, so each parses and checks its arguments before it imports what does the work.
"""
