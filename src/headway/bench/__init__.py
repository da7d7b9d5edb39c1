"""`headway bench`: our kernels beside their peers."""
