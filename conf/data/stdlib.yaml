# The .py files of the running Python: about 12 MB of real text, with no download.
kind: stdlib
