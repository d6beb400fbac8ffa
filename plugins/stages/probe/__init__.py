"""`submit probe`: latency and throughput between two tasks."""
