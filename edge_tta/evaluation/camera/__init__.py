"""A simulated camera: weather and lens in linear light, then automatic exposure, sensor noise and H.264."""
