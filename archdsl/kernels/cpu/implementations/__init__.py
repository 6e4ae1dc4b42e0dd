"""The ways to run a convolution, a file each. The registry imports them all."""
