"""Two hosts on one machine: network namespaces joined by a cable. Needs root and iproute2."""

import os
import signal
import subprocess
from contextlib import suppress

ADDRESSES = {"node1": "10.213.0.1", "node2": "10.213.0.2"}
NODES = list(ADDRESSES)
CARD = "cable"


def ip(*args):
    return subprocess.run(["ip", *args], check=True, capture_output=True, text=True).stdout


class Network:
    def __init__(self, folder):
        self._hosts = folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{at} {node}\n" for node, at in ADDRESSES.items()))
        self._spaces = {node: f"semdec-{os.getpid()}-{folder.name}-{node}" for node in NODES}

    def __enter__(self):
        first, second = self._spaces.values()
        for space in (first, second):
            ip("netns", "add", space)
        ip("-n", first, "link", "add", CARD, "type", "veth", "peer", "name", CARD, "netns", second)
        for node, space in self._spaces.items():
            ip("-n", space, "address", "add", f"{ADDRESSES[node]}/24", "dev", CARD)
            for card in ("lo", CARD):
                ip("-n", space, "link", "set", card, "up")
        return self

    def __exit__(self, *_):
        for node, space in self._spaces.items():
            for pid in self.pids(node):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            ip("netns", "delete", space)

    def on(self, node, *command):
        """The command line that runs `command` on a node, under the node's host name."""
        enter = f'hostname {node} && mount --bind "$0" /etc/hosts && GLOO_SOCKET_IFNAME={CARD} exec "$@"'
        wrapper = ["ip", "netns", "exec", self._spaces[node], "unshare", "--uts", "sh", "-c", enter, self._hosts]
        return [str(word) for word in (*wrapper, *command)]

    def pids(self, node):
        return [int(pid) for pid in ip("netns", "pids", self._spaces[node]).split()]

    def set_link(self, state):
        ip("-n", self._spaces["node2"], "link", "set", CARD, state)

    def throttle(self, megabits):
        """Limit each direction to this many megabits per second."""
        for space in self._spaces.values():
            limit = ["rate", f"{megabits}mbit", "burst", "256kb", "latency", "200ms"]
            ip("netns", "exec", space, "tc", "qdisc", "replace", "dev", CARD, "root", "tbf", *limit)
