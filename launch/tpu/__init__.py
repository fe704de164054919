"""Cloud TPU slices, rented as queued resources and watched by a process on this machine."""
