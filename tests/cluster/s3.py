"""A real S3 server on loopback: SeaweedFS, with its gateway as a process of its own that can be taken down."""

import json
import socket
import subprocess

from tests.ranks import free_port, wait_until

HOST = "127.0.0.1"


class S3Server:
    def __init__(self, folder):
        self._folder, self._log = folder, (folder / "weed.log").open("w")
        self._ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        }
        self.port, self._grpc_port = free_port(), free_port()
        user = {"name": "tests", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "no_proxy": HOST,
        }

    def __enter__(self):
        sizes = "-master.volumeSizeLimitMB=64", "-volume.max=30", "-master.electionTimeout=1s"
        ports = (f"-{name}={port}" for name, port in self._ports.items())
        self._store = self._weed("server", "-filer", f"-ip={HOST}", "-dir=.", "-master.telemetry=false", *sizes, *ports)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._store.kill()
        self._store.wait()
        self._log.close()

    def start(self):
        filer = f"-filer={HOST}:{self._ports['filer.port']}.{self._ports['filer.port.grpc']}"
        ports = f"-port={self.port}", f"-port.grpc={self._grpc_port}", "-port.iceberg=0"
        self._gateway = self._weed("s3", filer, "-config=users.json", *ports)
        wait_until(self._listens, pause=0.2)

    def stop(self):
        self._gateway.kill()
        self._gateway.wait()

    def _weed(self, command, *flags):
        line = ["weed", "-logtostderr", command, f"-ip.bind={HOST}", *flags]
        return subprocess.Popen(line, cwd=self._folder, stdout=self._log, stderr=self._log)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0
