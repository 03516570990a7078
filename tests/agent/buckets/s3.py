"""Serves moto's S3 at an address that the test hosts can reach."""

import threading

import boto3
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class FakeS3:
    """`env` points rclone and boto3 at this server. moto shares its buckets among all servers of one process."""

    def __init__(self, bed):
        self.refuses_writes = False
        self.methods = []  # Each request adds its HTTP method.
        self._moto = create_backend_app("s3")
        self._server = make_server(bed.address, 0, self._serve, threaded=True, request_handler=Quiet)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.url = f"http://{bed.address}:{self._server.port}"
        self.settings = {"AWS_ENDPOINT_URL": self.url, "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        self.keys = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret-5f1c9a"}
        self.env = self.settings | self.keys
        keys = {name.lower(): value for name, value in self.keys.items()}
        self.client = boto3.client("s3", endpoint_url=self.url, region_name="us-east-1", **keys)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def put(self, bucket, objects=None, *, public=False):
        """Stores the objects, and makes their bucket if it is missing."""
        acl = "public-read" if public else "private"
        self.client.create_bucket(Bucket=bucket, ACL=acl)
        for key, text in (objects or {}).items():
            self.client.put_object(Bucket=bucket, Key=key, Body=text.encode(), ACL=acl)

    def objects(self, bucket):
        keys = [found["Key"] for found in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]
        return {key: self.client.get_object(Bucket=bucket, Key=key)["Body"].read().decode() for key in keys}

    def _serve(self, request, respond):
        self.methods.append(request["REQUEST_METHOD"])
        if self.refuses_writes and request["REQUEST_METHOD"] in ("PUT", "POST"):
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [_DENIED]
        return self._moto(request, respond)
