"""Where results go: JSON lines, mask images, an annotated video and Prometheus metrics."""
