"""Each request has a thread of its own, which ends with it, and several run at once."""

import http.client
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from training import build_model

model = build_model().eval()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with torch.no_grad():
            answer = model(torch.ones(16) * int(self.path[1:])).item()
        self.send_response(200, str(answer))
        self.end_headers()

    def log_message(self, *arguments):
        pass


def ask(number):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("GET", f"/{number}")
    with connection.getresponse() as response:
        return response.reason


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
server.daemon_threads = False
threading.Thread(target=server.serve_forever).start()
with ThreadPoolExecutor(3) as clients:
    print(list(clients.map(ask, range(200))))
server.shutdown()
server.server_close()
