"""The only module that imports Dask: a run's connection to the scheduler, and a worker's."""

import asyncio
import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from htpflow.engine.cluster.resources import Offers, Resources
from htpflow.engine.cluster.service import Service, perform
from htpflow.errors import InputError, ToolError

try:
    import dask.config
    import distributed
    from distributed.comm.addressing import get_address_host_port
    from distributed.utils import get_ip
except ImportError:
    raise InputError("Dask is not installed. Run `pip install 'htpflow[cluster]'`.") from None

# A worker's threads only wait for processes, so there is nothing for Dask to sample.
WORKER_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
}
_POLL_S = 1
_GATHER_S = 30
_ROSTER_S = 1


class Connection:
    def __init__(self, address: str, timeout_s: float) -> None:
        self._address = address
        self._mutex = threading.Lock()
        self._roster: Offers = {}
        self._addresses: set[str] = set()
        self._roster_expiry = 0.0
        self._closed = False
        # Its own reports are tracebacks, and its check of versions is looser than ours.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", category=distributed.versions.VersionMismatchWarning)
        try:
            self._client: Any = distributed.Client(  # type: ignore[no-untyped-call]
                address, timeout=timeout_s, set_as_default=False
            )
        except (OSError, ValueError, TypeError, RuntimeError):
            raise ToolError(_unreachable(address)) from None

    def workers(self) -> Offers:
        """The resources of each worker, by its name.

        All waiting Actions share one request to the scheduler.
        """
        with self._mutex:
            if time.monotonic() > self._roster_expiry:
                try:
                    self._update_roster()
                except Exception:
                    raise self._gone() from None
                self._roster_expiry = time.monotonic() + _ROSTER_S
            return self._roster

    def _update_roster(self) -> None:
        """Refresh the list of workers.

        It is large, so it is fetched only when a worker has joined or left.
        """
        if self._client.nthreads().keys() != self._addresses:
            known = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
            self._roster = {str(each["name"]): each["resources"] for each in known.values()}
            self._addresses = set(known)

    def call(self, label: str, request: str, resources: Resources, meanwhile: Callable[[], None]) -> str:
        """Send a request to a worker, and return its reply.

        `meanwhile` is called periodically, and raises to give up.
        """
        done = threading.Event()
        try:
            key = f"{label}-{os.urandom(16).hex()}"
            future = self._client.submit(perform, request, key=key, resources=dict(resources))
        except Exception:
            raise self._gone() from None
        try:
            future.add_done_callback(lambda _: done.set())
            while not self._closed and self._client.status == "running":
                if done.wait(_POLL_S):
                    with suppress(TimeoutError):  # Its worker was lost with the reply, so it runs again.
                        return str(future.result(_GATHER_S))
                meanwhile()
        except distributed.KilledWorker as error:
            raise ToolError(
                f"several workers were lost while they ran this, most recently {error.last_worker.name}. "
                "They may be out of memory: start them with a smaller --memory."
            ) from None
        except (CancelledError, OSError):
            pass
        except (ImportError, RuntimeError):
            raise ToolError(
                f"the scheduler at {self._address} could not pass the work on. Install this htpflow there."
            ) from None
        finally:
            future.release()
        raise self._gone()

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._client.close(timeout=2)

    def _gone(self) -> ToolError:
        lost = f"lost the scheduler at {self._address}. Run again when it is back; finished stages are kept."
        return ToolError("the run was stopped." if self._closed else lost)


def work(
    address: str, service: Service, *, timeout_s: float, started: Callable[[str], None], **options: Any
) -> None:
    """Serve until a signal comes or the scheduler ends. `options` are those of Dask's Worker."""

    async def serve() -> None:
        try:
            worker: Any = distributed.Worker(
                address,
                # Left to itself, Dask listens on every interface.
                host=get_ip(*get_address_host_port(address)),  # type: ignore[no-untyped-call]
                dashboard_address="127.0.0.1:0",
                dashboard=False,
                memory_limit=0,  # Actions run in child processes, which Dask's memory monitor would not see.
                death_timeout=timeout_s,
                **options,
            )
            worker.service = service
            await worker
        except (OSError, ValueError, RuntimeError) as error:
            taken = "name taken" in str(error.__cause__ or error)
            message = "another worker has that name. Choose another." if taken else _unreachable(address)
            raise ToolError(message) from None
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(NotImplementedError):  # Windows
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        started(str(worker.name))
        ends = [asyncio.ensure_future(each) for each in (stop.wait(), worker.finished())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        # Leave before the tools are ended, so that their Actions run again elsewhere and do not fail.
        await worker.close(executor_wait=False)

    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with dask.config.set(WORKER_CONFIG):
        asyncio.run(serve())


def _unreachable(address: str) -> str:
    return f"no Dask scheduler answers at {address}. Start one with `dask scheduler`, or correct the address."
