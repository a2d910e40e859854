"""A loopback stand-in for the part of Drive's v3 REST API that `drive.file` allows."""
