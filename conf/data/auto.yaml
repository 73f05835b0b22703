# The installed packages on a GPU, and the much smaller standard library on a CPU.
kind: auto
