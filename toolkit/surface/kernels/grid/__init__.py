"""The hash grid: its layout, its plain version, and its kernels for a CPU and for a GPU."""
