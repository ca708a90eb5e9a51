"""Each HTTP API's protocol: its request types, their conversion to Corral's requests, and its response writers."""
