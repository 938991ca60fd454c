"""The device mesh, and how each kind of array is split over it."""
