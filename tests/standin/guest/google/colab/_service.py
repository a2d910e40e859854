import http.client
import os


def post(route, body=""):
    """Call the service beside the VM, and return whether it agreed."""
    connection = http.client.HTTPConnection(os.environ["TBE_RUNTIME_ADDR"])
    try:
        connection.request("POST", route, body.encode())
        return connection.getresponse().status == 200
    finally:
        connection.close()
