"""What differs between array libraries, and the boundary between users' data and kernels."""
