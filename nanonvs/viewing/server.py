"""The viser server, and the loop in which its tabs share the model."""

import re
import socket
import threading
import warnings
from collections import deque
from functools import partial
from typing import Any
from unittest import mock

from nanonvs.errors import Refusal, import_optional
from nanonvs.viewing.session import Session
from nanonvs.viewing.tab import SaveFunction, Tab

MAX_CLOSED_TABS = 16  # whose state is kept, for a reload
DRAFT_POLL_INTERVAL = 0.05  # in seconds


def check_address(host: str) -> None:
    """Refuse a host that cannot be bound. viser would try every port and then hang."""
    try:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise Refusal(f"--host {host}: not an address of this machine ({error})") from None


def create_private_server(host: str, port: int) -> Any:
    """A viser server that refuses other origins, with viser's public tunnel disabled."""
    viser = import_optional("viser", "viewer")
    websockets = import_optional("websockets.asyncio.server", "viewer")
    # Any page in the user's browser may open a WebSocket to localhost, and viser does not check the Origin header.
    own_origin = re.compile(rf"https?://(localhost|127\.0\.0\.1|\[::1\]|{re.escape(host)})(:\d+)?")
    serve = partial(websockets.serve, origins=None if host in ("0.0.0.0", "::") else [own_origin])
    with mock.patch.object(websockets, "serve", serve):
        server = viser.ViserServer(host, port, label="nanonvs", verbose=False)
    server.request_share_url = lambda: None
    server.gui.configure_theme(show_share_button=False, show_logo=False)
    server.gui.main_panel.dock_right()
    warnings.filterwarnings("ignore", "Queued a .* on a closed connection")  # a tab can close at any time
    return server


class Viewer:
    def __init__(self, session: Session, server: Any, save: SaveFunction) -> None:
        self.session = session
        self.save = save
        self.has_work = threading.Event()
        self.open_tabs: dict[int, Tab] = {}  # by client id
        self.closed_tabs = deque[Tab](maxlen=MAX_CLOSED_TABS)
        server.on_client_connect(self._connect_tab)
        server.on_client_disconnect(self._disconnect_tab)

    async def _connect_tab(self, client: Any) -> None:
        self.open_tabs[client.client_id] = Tab(client, self.session, self.save, self._find_tab, self.has_work.set)

    async def _disconnect_tab(self, client: Any) -> None:
        if tab := self.open_tabs.pop(client.client_id, None):
            tab.is_active = False
            self.closed_tabs.append(tab)
            self.has_work.set()

    def _list_tabs(self) -> list[Tab]:
        return [*self.open_tabs.values(), *self.closed_tabs]

    def _find_tab(self, token: str | None) -> Tab | None:
        return next((tab for tab in self._list_tabs() if tab.token == token), None)

    def serve_once(self) -> None:
        """Wait for work, and give each tab one turn. A closed tab only finishes its saves."""
        has_draft = any(tab.is_active and tab.frame and tab.frame.draft_time for tab in self._list_tabs())
        self.has_work.wait(DRAFT_POLL_INTERVAL if has_draft else None)
        self.has_work.clear()
        for tab in self._list_tabs():
            tab.process_updates()
