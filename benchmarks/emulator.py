"""Google Cloud Storage, emulated on loopback, for the soak and the tests."""

import contextlib
import functools
import http.server
import logging
import os
import subprocess
import threading
import time

from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

BUCKET = "gs://runs"


def isolated(words):
    """The command, with no network but a loopback of its own, and its own mounts and host name."""
    return ["unshare", "-rnum", "sh", "-c", 'ip link set lo up && exec "$@"', "-", *map(str, words)]


@functools.cache
def can_isolate():
    with contextlib.suppress(OSError):
        return subprocess.run(isolated(["true"]), capture_output=True).returncode == 0
    return False


class Handler(RequestHandler):
    error_message_format = '{"error": {"code": %(code)d, "message": "%(message)s"}}'

    def parse_request(self):
        is_sound = super().parse_request()
        size = int(self.headers.get("Content-Length", 0)) if is_sound else 0
        if is_sound and time.monotonic() < self.server.down_until:
            self.rfile.read(size)
            self.send_error(503, "Unavailable")
            return False
        self.storage.last_read = None
        return is_sound

    def end_headers(self):
        # The service sends this with each object, and TensorStore needs it. The emulator does not.
        if self.command == "GET" and self.storage.last_read:
            self.send_header("x-goog-generation", self.storage.last_read["generation"])
        super().end_headers()


class NotingStorage(Storage):
    last_read = None

    def __init__(self):
        super().__init__(use_memory_fs=True)
        self.writes = []  # The time, name and size of each.

    def create_file(self, bucket_name, file_name, content, file_obj, file_id=None):
        self.writes.append((time.monotonic(), file_name, len(content)))
        file_obj["generation"] = str(time.time_ns() // 1000)
        return super().create_file(bucket_name, file_name, content, file_obj, file_id)

    def get_file_obj(self, *args, **kwargs):
        self.last_read = super().get_file_obj(*args, **kwargs)
        return self.last_read


class Emulator(http.server.HTTPServer):
    """Serves from when it is made, and points this process and its children at itself."""

    request_queue_size = 256
    down_until = 0.0  # By time.monotonic. Until then, every answer is 503.

    def __init__(self):
        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        self.storage = NotingStorage()
        buckets.create_bucket(BUCKET.removeprefix("gs://"), self.storage)
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, self.storage))
        address = f"http://127.0.0.1:{self.server_port}"
        os.environ.update(
            STORAGE_EMULATOR_HOST=address,
            TENSORSTORE_GCS_HTTP_URL=address,
            TENSORSTORE_GCS_HTTP_VERSION="1.1",
            TENSORSTORE_GCS_BACKEND="gcs",
            GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
            NO_GCE_CHECK="true",
        )
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that was killed leaves its request half sent."""
