"""`hydralm check`: every backend against its reference, and every mixer against what a mixer must do."""
