"""Infrastructure for all packages: devices, threads, caches, step checkpoints and progress bars."""
