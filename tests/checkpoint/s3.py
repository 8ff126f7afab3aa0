"""A real S3 server on loopback: moto, or SeaweedFS if `SEAWEEDFS` is the path of its `weed` program."""

import contextlib
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

from tests.jobs import start_command, wait_until
from tests.rpc.cluster import free_port

BUCKET, KEY, SECRET = "models", "dummy-key", "dummy-secret"
MOTO = """if True:
    import logging, sys
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import run_simple
    logging.disable(logging.INFO)
    run_simple("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True)
"""


def environment(port):
    """All that a client needs, so that it asks nobody else."""
    return {
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def server():
    """Yields the server's process and its port, once it has an empty bucket."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        weed = os.environ.get("SEAWEEDFS")
        command = _seaweedfs(weed, Path(folder), port) if weed else [sys.executable, "-c", MOTO, port]
        with start_command(command, env=environment(port), cwd=folder) as running:
            wait_until(lambda: running.process.poll() is not None or (_listens(port) and _has_bucket(port)))
            assert running.process.poll() is None, running.so_far().output
            yield running.process, port


def _seaweedfs(weed, folder, port):
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = [
        f"-{role}.port{kind}={free_port()}"
        for role in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    s3 = [
        "-s3",
        f"-s3.port={port}",
        f"-s3.port.grpc={free_port()}",
        "-s3.port.iceberg=0",
        "-s3.config=s3.json",
    ]
    limits = ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=40"]
    return [weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *ports, *s3, *limits]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _has_bucket(port):
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(proxies={}, defaults_mode="standard"),
    )
    with contextlib.closing(client), contextlib.suppress(botocore.exceptions.ClientError):
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        return client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes")
    return False
