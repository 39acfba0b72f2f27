import http.client
import json
from urllib.parse import quote, urlencode, urlsplit

import pytest


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.body = response.status, response.headers, response.read()

    @property
    def json(self):
        return json.loads(self.body)


class Api:
    """Plain HTTP to the bucket `b`: no retries, redirects or decompression."""

    def __init__(self, emulator):
        self.emulator = emulator

    def open(self, method, target, body=None, headers=None, timeout=60, **query):
        url = urlsplit(target)
        path = f"{url.path}?{'&'.join(filter(None, [url.query, urlencode(query)]))}"
        connection = http.client.HTTPConnection("127.0.0.1", self.emulator.port, timeout=timeout)
        try:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, body, {"Connection": "close", **(headers or {})})
            return connection.getresponse()
        except BaseException:
            connection.close()
            raise

    def __call__(self, *args, **kwargs):
        with self.open(*args, **kwargs) as response:
            return Reply(response)

    def path(self, name, bucket="b"):
        return f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}"

    def download(self, name, headers=None, **query):
        return self("GET", f"/download{self.path(name)}", None, headers, alt="media", **query)

    def upload(self, name, data, headers=None, bucket="b", **query):
        path = f"/upload/storage/v1/b/{bucket}/o"
        return self("POST", path, data, headers, uploadType="media", name=name, **query)

    def session(self, name, headers=None, **query):
        path = "/upload/storage/v1/b/b/o"
        reply = self("POST", path, {"name": name}, headers, uploadType="resumable", **query)
        assert reply.status == 200
        return reply.headers["location"]

    def chunk(self, session, offset, data, total="*", headers=None, method="PUT"):
        span = f"{offset}-{offset + len(data) - 1}" if data else "*"
        headers = {"Content-Range": f"bytes {span}/{total}", **(headers or {})}
        return self(method, session, data, headers)

    def pages(self, bucket="b", **query):
        while True:
            page = self("GET", f"/storage/v1/b/{bucket}/o", **query).json
            yield page
            if "nextPageToken" not in page:
                return
            query["pageToken"] = page["nextPageToken"]

    def listing(self, **query):
        """The names and the prefixes of all pages."""
        pages = list(self.pages(**query))
        names = [item["name"] for page in pages for item in page.get("items", [])]
        return names, [prefix for page in pages for prefix in page.get("prefixes", [])]


@pytest.fixture
def api(gcs_emulator):
    gcs_emulator.create_bucket("b")
    return Api(gcs_emulator)


@pytest.fixture
def api_for():
    return Api
