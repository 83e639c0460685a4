"""A webhook's other end. It fails for as long as the file `down` exists."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body, is_down = self.rfile.read(int(self.headers["Content-Length"])), Path("down").exists()
        with open("refused" if is_down else "posted", "ab") as log:
            log.write(self.headers["Authorization"].encode() + b"\t" + body + b"\n")
        self.send_response(503 if is_down else 204)
        self.end_headers()


HTTPServer(("127.0.0.1", 8099), Receiver).serve_forever()
