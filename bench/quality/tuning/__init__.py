"""`contrafuse-bench tune`: searches on one half of the images, and tests the winner on the other."""
