"""The command line. Each command only gathers its options and calls one function."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from vllm_images import engine, ui
from vllm_images.build import build, build_if_missing, print_commands
from vllm_images.build.request import DEVICES, Request, one_of
from vllm_images.errors import UserError
from vllm_tools.errors import ToolError

app = typer.Typer(
    help="Builds vLLM container images that hold exactly the wheels their lock names.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
engine_app = typer.Typer(help="The private engine, for machines that have none.", no_args_is_help=True)
app.add_typer(engine_app, name="engine")
Option = typer.Option

Device = Annotated[str, Option(metavar="cpu|cuda", help="Which image.")]
Targets = Annotated[
    list[str] | None,
    Option("--target", metavar="T", help="vllm-openai (default), vllm-test, vllm-dev, vllm-wheel."),
]
Release = Annotated[str | None, Option(metavar="V", help="A locked vLLM release.")]
Sources = Annotated[
    str, Option(envvar="SOURCES", metavar="auto|upstream|pypi", help="Where CPU wheels come from.")
]
Wheelhouse = Annotated[
    Path | None, Option(metavar="DIR", help="Wheels that replace their lock entries, or add to them.")
]
Extras = Annotated[list[str] | None, Option("--extra", metavar="NAME", help="audio, bench, ray or runai.")]
OverrideTritonKernels = Annotated[
    bool, Option("--override-triton-kernels", help="Let the wheelhouse's triton_kernels shadow vLLM's.")
]
Refresh = Annotated[bool, Option("--refresh", help="Take Debian's current updates.")]


@app.command("build")
def build_command(
    device: Device = "cpu",
    targets: Targets = None,
    release: Release = None,
    sources: Sources = "auto",
    tag: Annotated[
        list[str] | None, Option(metavar="NAME", help="Instead of TARGET:DEVICE. Repeat it for more names.")
    ] = None,
    cpu_isa: Annotated[
        str | None,
        Option(metavar="ISA", help="native (default), all (default with --push), avx2, avx512, avx512bf16."),
    ] = None,
    wheelhouse: Wheelhouse = None,
    source: Annotated[
        Path | None, Option(metavar="DIR", help="Your vLLM checkout or unpacked sdist.")
    ] = None,
    patches: Annotated[
        list[Path] | None, Option("--patch", metavar="FILE", help="Applied in the order given.")
    ] = None,
    extras: Extras = None,
    additions: Annotated[
        list[str] | None, Option("--with", metavar="REQUIREMENT", help="Resolved under the image's pins.")
    ] = None,
    platform: Annotated[str | None, Option(metavar="P", help="linux/amd64 or linux/arm64.")] = None,
    onednn: Annotated[
        Path | None, Option(metavar="DIR", help="oneDNN source to compile instead of Debian's.")
    ] = None,
    flashinfer_kernels: Annotated[
        bool, Option("--flashinfer-kernels", help="Add FlashInfer's prebuilt kernels.")
    ] = False,
    override_triton_kernels: OverrideTritonKernels = False,
    offline: Annotated[
        Path | None, Option(metavar="DIR", help="Build with no network from `fetch`'s folder.")
    ] = None,
    output: Annotated[Path, Option(metavar="DIR", help="Where vllm-wheel goes.")] = Path("dist"),
    refresh: Refresh = False,
    no_cache: Annotated[bool, Option("--no-cache", help="Run every step again.")] = False,
    push: Annotated[bool, Option("--push", help="Push --tag, with zstd layers.")] = False,
    builder: Annotated[str | None, Option(metavar="NAME", help="A buildx builder.")] = None,
    cache_from: Annotated[list[str] | None, Option(metavar="SPEC", help="As for buildx.")] = None,
    cache_to: Annotated[list[str] | None, Option(metavar="SPEC", help="As for buildx.")] = None,
    verbose: Annotated[bool, Option("--verbose", help="Show buildx's whole output.")] = False,
    print_only: Annotated[bool, Option("--print", help="Print the buildx command. Needs no engine.")] = False,
) -> None:
    """Build images."""
    tags = [tag] if isinstance(tag, str) else tag or []
    request = Request(
        device=device,
        targets=list(dict.fromkeys(targets or ["vllm-openai"])),
        release=release,
        sources=sources,
        tag=tags[0] if tags else None,
        more_tags=tags[1:],
        cpu_isa=cpu_isa,
        wheelhouse=wheelhouse,
        source=source,
        patches=patches or [],
        extras=extras or [],
        additions=additions or [],
        platform=platform,
        onednn=onednn,
        flashinfer_kernels=flashinfer_kernels,
        override_triton_kernels=override_triton_kernels,
        offline=offline,
        output=output,
        refresh=refresh,
        no_cache=no_cache,
        push=push,
        builder=builder,
        cache_from=cache_from or [],
        cache_to=cache_to or [],
        verbose=verbose,
    )
    if print_only:
        print_commands(request)
    else:
        build(request)


@app.command("serve")
def serve_command(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[MODEL] [-- VLLM ARGS]")] = None,
    device: Device = "cpu",
    release: Release = None,
    sources: Sources = "auto",
    image: Annotated[str | None, Option(metavar="NAME", help="Serve this image, and build nothing.")] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="0.0.0.0 opens the server to other machines.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
) -> None:
    """Build the image if it is missing, and serve a model until Ctrl-C."""
    from vllm_images import serve

    vllm_args = list(arguments or [])
    model = vllm_args.pop(0) if vllm_args and not vllm_args[0].startswith("-") else serve.DEFAULT_MODEL
    request = Request(device=one_of("device", device, DEVICES), release=release, sources=sources)
    request.check()
    docker = engine.connect(buildx=False, create=not image)
    serve.preflight(docker, model, host, port, device, vllm_args)
    raise typer.Exit(
        serve.serve(docker, image or build_if_missing(request, docker), model, vllm_args, device, host, port)
    )


@app.command("doctor")
def doctor_command(
    image: str,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    gpu: Annotated[bool, Option("--gpu", help="Also run the mxfp4 check on a GPU.")] = False,
) -> None:
    """Check any image that has vLLM. Exit 0: healthy; 1: faults; 2: could not check."""
    from vllm_images.doctor import doctor

    try:
        docker = engine.connect(buildx=False, create=False)
    except UserError as error:
        error.exit_code = 2
        raise
    raise typer.Exit(doctor(docker, image, as_json, gpu))


@app.command("lock")
def lock_command(
    release: str,
    upgrade: Annotated[
        list[str] | None, Option("--upgrade-package", metavar="NAME[==V]", help="Move this pin.")
    ] = None,
    source: Annotated[
        Path | None, Option(metavar="DIR", help="Take the requirements from this checkout.")
    ] = None,
) -> None:
    """Write the hashed locks of a vLLM release."""
    from vllm_images.lock import lock_release

    lock_release(release, upgrade or [], source)


@app.command("fetch")
def fetch_command(
    folder: Path,
    device: Device = "cpu",
    targets: Targets = None,
    release: Release = None,
    sources: Sources = "auto",
    wheelhouse: Wheelhouse = None,
    extras: Extras = None,
    override_triton_kernels: OverrideTritonKernels = False,
    refresh: Refresh = False,
) -> None:
    """Download all that a build needs into one folder, for `build --offline`."""
    from vllm_images.fetch import fetch

    request = Request(
        device=device,
        targets=targets or ["vllm-openai"],
        release=release,
        sources=sources,
        wheelhouse=wheelhouse,
        extras=extras or [],
        override_triton_kernels=override_triton_kernels,
        refresh=refresh,
    )
    fetch(request, folder)


@app.command("report")
def report_command(
    image: str,
    output: Annotated[Path, Option(metavar="DIR", help="Where the page and the SBOM go.")] = Path(),
) -> None:
    """Show what fills an image, and write an HTML page and a CycloneDX SBOM."""
    from vllm_images.report import report

    report(engine.connect(buildx=False, create=False), image, output)


@engine_app.command("up")
def engine_up() -> None:
    """Start the private engine, unless another one answers."""
    engine.up()


@engine_app.command("down")
def engine_down() -> None:
    """Stop the private engine, and no other."""
    engine.down()


@engine_app.command("env")
def engine_env() -> None:
    """Print shell lines that point `docker` at the engine in use."""
    print(engine.env_exports())


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="vllm-images")
    except (UserError, ToolError) as error:
        ui.say(f"error: {error.cause}\nfix: {error.fix}")
        sys.exit(error.exit_code if isinstance(error, UserError) else 1)
    except OSError as error:
        ui.say(f"error: {error}\nfix: check that path's permissions, and that its disk has room")
        sys.exit(1)


if __name__ == "__main__":
    main()
