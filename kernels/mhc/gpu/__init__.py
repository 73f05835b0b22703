"""The Triton kernels of mHC and their launchers. Importing any of them imports Triton."""
