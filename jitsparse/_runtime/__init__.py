"""What every operation shares: array exchange, compiling, threads and streams."""
