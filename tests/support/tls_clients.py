"""Runs inside an image: points HTTP clients at a TLS server on loopback, and prints which ones trust it.

CLIENTS names the clients to try. The default is all of them. A client trusts the server if it sends a request.
"""

import json
import os
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

LIBRARIES = {
    "urllib": "import urllib.request; urllib.request.urlopen(url)",
    "requests": "import requests; requests.get(url)",
    "httpx": "import httpx; httpx.get(url)",
    "httpx2": "import httpx2; httpx2.get(url)",
    "aiohttp": "import aiohttp, asyncio\nasync def get(): await aiohttp.ClientSession().get(url)\nasyncio.run(get())",
    "huggingface_hub": "import huggingface_hub as hub; hub.hf_hub_download('a/b', 'c', endpoint=url)",
    "hf_xet": "import hf_xet as xet\n"
    "with xet.XetSession().new_file_download_group(endpoint=url, token='t', token_expiry_unix_secs=2**33) as group:\n"
    "    group.start_download_file(xet.XetFileInfo('ab' * 32, 1), '/tmp/xet')",
    "botocore": "import botocore.session\n"
    "botocore.session.Session().create_client('s3', 'r', endpoint_url=url, "
    "aws_access_key_id='a', aws_secret_access_key='b').list_buckets()",
    "grpc": "import grpc\n"
    "grpc.secure_channel(url.removeprefix('https://'), grpc.ssl_channel_credentials()).unary_unary('/a/b')(b'')",
}
PROGRAMS = {
    "pip": ["pip", "download", "--dest=/tmp", "absent", "--index-url"],
    "uv": ["uv", "pip", "install", "--target=/tmp/uv", "absent", "--default-index"],
    "curl": ["curl"],
    "wget": ["wget", "--output-document=-"],
    "git": ["git", "ls-remote"],
}
COMMANDS = PROGRAMS | {
    name: [sys.executable, "-c", f"import sys; url = sys.argv[1]\n{code}"]
    for name, code in LIBRARIES.items()
    if find_spec(name)
}


def trusts(name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/certificates/server.pem")
    context.set_alpn_protocols(["http/1.1", "h2"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(90)
        url = f"https://localhost:{server.getsockname()[1]}"
        client = subprocess.Popen([*COMMANDS[name], url], stdout=sys.stderr)
        connection, _ = server.accept()
        try:
            return bool(context.wrap_socket(connection, server_side=True).recv(1))
        except OSError:
            return False
        finally:
            client.kill()


if __name__ == "__main__":
    names = os.environ.get("CLIENTS", "").split() or list(COMMANDS)
    with ThreadPoolExecutor(4) as pool:
        print(json.dumps(dict(zip(names, pool.map(trusts, names), strict=True))))
