"""What the server tells about its work: the log, Prometheus's metrics and recent activity."""
