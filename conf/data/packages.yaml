# The .py files of the packages installed in this environment: far more text than stdlib, with no download.
kind: packages
