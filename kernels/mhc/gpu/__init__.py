"""The GPU kernels of mHC and their launchers. All but `one_pass` and `strides` import Triton."""
