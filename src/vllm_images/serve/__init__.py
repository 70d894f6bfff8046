"""`vllm-images serve`: one server in the foreground, gone when the command ends."""

import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import httpx

from vllm_images import model as models
from vllm_images import ui
from vllm_images.credentials import redact
from vllm_images.engine import Engine
from vllm_images.network import host_network
from vllm_images.serve import checks
from vllm_images.serve.container import Server, error_in, send
from vllm_images.serve.plan import Plan
from vllm_tools.common import tasks
from vllm_tools.image.start import api_key, key_middleware
from vllm_tools.spec.errors import ToolError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def default_model(held: models.Model | None) -> str:
    return held.served_name if held else DEFAULT_MODEL


def preflight(
    engine: Engine,
    model: str,
    host: str,
    port: int,
    device: str,
    vllm_args: Sequence[str] = (),
    held: models.Model | None = None,
) -> None:
    """Refuse, before an image is built, what could not be served afterwards. `held` is the image's own model."""
    checks.arguments(vllm_args)
    checks.engine_fits(engine, device)
    checks.free_address(engine, host, port)
    if not models.if_meant(held, model, vllm_args):
        checks.model_source(engine, host_network(), model)


def with_model(plan: Plan) -> Plan:
    """Settle where the model comes from: the image, a folder, the Hub or the cache volume."""
    model, network = plan.model, plan.network
    if held := models.if_meant(models.of_image(plan.engine, plan.image), model, plan.vllm_args):
        return replace(plan, held=held)
    if not (access := checks.model_source(plan.engine, network, model, plan.image)):
        return plan
    if access.problem:
        ui.warn(f"serving the copy of {model} that was downloaded earlier. {access.problem.cause}")
    return replace(plan, offline=bool(access.problem), anonymous=not access.token)


def serve(
    engine: Engine,
    image: str,
    model: str,
    vllm_args: Sequence[str],
    device: str,
    host: str = "127.0.0.1",
    port: int = 8000,
) -> int:
    """Run until a stop signal comes, and return a shell's exit status. A server that ends without one is an error."""
    checks.arguments(vllm_args)
    checks.image_fits(engine, image, device)
    address = checks.free_address(engine, host, port)
    plan = with_model(Plan(engine, host_network(), image, model, vllm_args, device, address, port))
    plan = checks.reach_loopback(plan)
    if not address.is_loopback and not plan.key:
        plan = replace(plan, made_key=secrets.token_hex(24))

    with _stop_signals() as received:
        try:
            with plan.created(f"serve-{port}", plan.create_arguments()) as server:
                ui.say(f"Starting {model} in the container {server.name}. Ctrl-C stops it.")
                _attend(plan, server, received)
        except ToolError:
            if not received:  # Ctrl-C also ends the `docker` that was running.
                raise
    return 128 + received[0] if received else 0


def _attend(plan: Plan, server: Server, received: list[int]) -> None:
    errors: list[str] = []
    with server.start_attached() as attached:
        relay = threading.Thread(target=_relay, args=(attached.stdout, errors))
        relay.start()
        try:
            ready = _watch(plan, server, attached, received)
        finally:
            if attached.poll() is None:
                plan.engine.run("stop", "-t", "20", server.name, check=False)
                plan.engine.run("kill", server.name, check=False)  # A second Ctrl-C ends the wait above.
                with suppress(subprocess.TimeoutExpired):
                    attached.wait(20)  # It ends when the engine has removed the container.
                attached.kill()
            relay.join()
    if received:
        return
    if attached.returncode or not ready or not server.was_asked_to_stop():
        raise _died(attached.returncode, ready, errors, out_of_memory=bool(server.events("oom")))
    ui.say("The server was stopped through the engine.")


def _watch(plan: Plan, server: Server, attached: subprocess.Popen[str], received: list[int]) -> bool:
    """Say so when the server is ready, and wait for the end. Returns whether it ever was ready."""
    started, ready = time.monotonic(), False
    with replace(server, timeout=3).http() as client:
        while not received and attached.poll() is None:
            with suppress(httpx.TransportError):
                if (
                    not ready
                    and client.get("/health").status_code == 200
                    and server.owns_port(plan.port, plan.on_host_network)
                ):
                    _announce(plan, client, time.monotonic() - started)
                    ready = True
            time.sleep(0.25)
    return ready


def _task(plan: Plan, server: httpx.Client) -> tasks.Request | None:
    """A --config file may hold another key. Every route then seems to exist, so the task is taken to be chat."""
    headers = {b"Authorization": f"Bearer {plan.key}".encode()}
    with httpx.Client(base_url=server.base_url, headers=headers, trust_env=False, timeout=30) as client:
        task = next(iter(tasks.find(partial(send, client))), None)
        with suppress(httpx.TimeoutException):  # A refusal comes at once.
            if task == tasks.TRANSCRIPTION and tasks.UNDECODED in send(client, tasks.TRANSCRIPTION)[1]:
                ui.warn(f"{tasks.NO_DECODER.cause}. To fix that, {tasks.NO_DECODER.fix}.")
    return task


def _announce(plan: Plan, client: httpx.Client, seconds: float) -> None:
    must_be_closed = not plan.address.is_loopback and not key_middleware.opened(os.environ)
    if must_be_closed and client.get("/invocations").status_code != httpx.codes.UNAUTHORIZED:
        raise ToolError(
            f"In {plan.image} the key does not cover /invocations, so other machines could use the model.",
            "Build the image again with this version of vllm-images, "
            f"or accept that with {key_middleware.OPEN_VARIABLE}='/*'.",
        )
    task = _task(plan, client)
    if plan.made_key:  # This is the one place that shows it, so it bypasses ui.say, which hides secrets.
        ui.console.print(
            "\nOther machines can reach this server, so it needs a key. This one lasts until it stops:\n"
            f"export {api_key.VARIABLE}={plan.made_key}"
        )
    ui.say(f"\nReady on {plan.url} after {seconds:.0f} s. Try:")
    print(plan.curl(task), flush=True)


def _relay(log: Iterable[str], errors: list[str]) -> None:
    for line in map(redact, log):
        if error := error_in(line):
            errors[:] = [error]
        with suppress(OSError):  # The terminal may be gone, and the log must still be drained.
            print(line, end="", file=sys.stderr, flush=True)


def _died(status: int, ready: bool, errors: list[str], out_of_memory: bool) -> ToolError:
    cause = f"The server stopped {'on its own' if ready else 'before it was ready'}, with status {status}"
    if out_of_memory or status == 128 + signal.SIGKILL:
        return ToolError(
            f"{cause}: the kernel killed one of its processes for lack of memory."
            if out_of_memory
            else f"{cause}: it was killed, most often for lack of memory.",
            "Free some memory, choose a smaller model, or add `-- --kv-cache-memory-bytes 1G`.",
        )
    return ToolError(
        f"{cause}. Its last error was: {errors[0]}" if errors else f"{cause}.",
        "Its log is above. vLLM's arguments go after `--`, as in `-- --max-model-len 2048`.",
    )


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Collect requests to stop, so that none interrupts the clean-up. Under nohup, SIGHUP stays ignored."""
    received: list[int] = []
    wanted = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        wanted.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda got, _: received.append(got)) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
