"""`verify`, which compares strategies, and `placement`, which measures device memory."""
