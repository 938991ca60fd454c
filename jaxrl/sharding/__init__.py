"""Sets up the devices and hosts of a job, and says how each kind of array is split over them."""
