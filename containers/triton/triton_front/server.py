"""Runs the front and Triton as one unit: when either ends, so does the other."""

import asyncio
import logging
import signal
from pathlib import Path

from aiohttp import web

from triton_front import repository
from triton_front.ensembles import Ensembles
from triton_front.errors import FatalError
from triton_front.metrics import PERIOD_SECONDS
from triton_front.process import TritonProcess
from triton_front.routes import make_app
from triton_front.service import Service
from triton_front.settings import Settings
from triton_steps.leases import Leases

log = logging.getLogger(__name__)

DRAIN_SECONDS = 18
"""With the time that Triton takes to exit, inside the 30 s between SageMaker's SIGTERM and its SIGKILL."""


async def serve(settings: Settings, work_dir: Path) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    machine = repository.Machine.inspect(settings.triton_home)
    if not machine.gpus:
        log.warning("No GPU is visible, so the models run on the CPU.")
    leases = Leases(work_dir / "leases")
    repository.write(work_dir / "models", settings, machine, leases.folder)
    try:
        triton = TritonProcess(settings, work_dir / "models")
    except OSError as error:
        raise FatalError(f"Triton did not start: {error}. Set TRITON_HOME to its folder.") from None

    ensembles = Ensembles(triton.grpc_port, leases)
    service = Service(settings, machine, ensembles)
    # Cancelling the handler of a caller who has left is what stops their generation.
    runner = web.AppRunner(make_app(service), handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await _listen(runner, settings)
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(_run(service, triton)), tasks.create_task(_fail_on_death(triton))]
            await stop.wait()
            log.info("Stopping: finishing the calls in flight.")
            await service.drain(DRAIN_SECONDS)
            for task in background:
                task.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    finally:
        await runner.cleanup()
        await ensembles.close()
        await triton.stop()
        _publish(service)


async def _listen(runner: web.AppRunner, settings: Settings) -> None:
    try:
        await web.TCPSite(runner, settings.bind_host, settings.sagemaker_bind_to_port).start()
    except OSError as error:
        raise FatalError(f"Cannot listen: {error}. Change BIND_HOST or SAGEMAKER_BIND_TO_PORT.") from None


async def _run(service: Service, triton: TritonProcess) -> None:
    await service.wait_for_models()
    triton.watch_workers()
    await service.warm_up()
    log.info("Ready.")
    while True:
        _publish(service)
        await asyncio.sleep(PERIOD_SECONDS)


async def _fail_on_death(triton: TritonProcess) -> None:
    raise FatalError(f"{await triton.death()} Any cause that it gave is above.")


def _publish(service: Service) -> None:
    # One write, so that Triton's own output cannot land between the line and its end.
    print(service.metrics.embedded_line() + "\n", end="", flush=True)
