"""HTTP. Each dialect only translates to the one request and from the one stream of events."""
