"""What kernels are compiled with, and the machine operations that they are written in."""
