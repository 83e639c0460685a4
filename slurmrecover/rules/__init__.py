"""What the kernel's and the driver's messages mean."""
