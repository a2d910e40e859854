"""`/opt/google/drive/drive`, as far as it flushes. Its first argument is the service's address."""

import socket
import sys


def main(service, *flags):
    options = {name: value for name, _, value in (flag.partition("=") for flag in flags)}
    if options.keys() != {"--push_changes_and_quit", "--single_process", "--timeout_sec"}:
        sys.exit(f"Not the flags of a flush: {flags}")
    host, port = service.split(":")
    with socket.create_connection((host, port), int(options["--timeout_sec"]) or None) as link:
        link.sendall(b"POST /drivefs/flush HTTP/1.0\r\nContent-Length: 0\r\n\r\n")
        if b" 200 " not in link.makefile("rb").readline():
            sys.exit("The changes were not pushed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
