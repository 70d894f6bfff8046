"""The command line. Each command only gathers its options and calls one function."""

import signal
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from vllm_images import engine, ui
from vllm_images import model as models
from vllm_images.build import build, build_if_missing, print_commands
from vllm_images.build.request import DEVICES, Request, bad_option
from vllm_images.image_file import model as image_files
from vllm_images.image_file.apply import apply
from vllm_images.serve.container import START_SECONDS
from vllm_tools.common.model import lora
from vllm_tools.image.verify.doctor.cli import TIMEOUT
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.options import OPTIONS
from vllm_tools.spec.version import VERSION

app = typer.Typer(
    help="Builds vLLM container images that hold exactly the wheels their lock names.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
engine_app = typer.Typer(help="The private engine, for machines that have none.", no_args_is_help=True)
app.add_typer(engine_app, name="engine")
Option = typer.Option
_CHECK_THE_PATH = "check that path's permissions, and that its disk has room"


# The groups of --help. A page lists them in the order of the command's parameters.
WHICH, PACKAGES, MODEL, OWN = "Which image", "Packages", "The model in the image", "Your own vLLM"
CPU, CUDA, RESULT, RUN = "CPU images", "CUDA images", "The result", "How the build runs"


def flag(group: str, usage: str, help: str, **settings: Any) -> Any:
    """`usage` is the flag with its placeholder."""
    name, _, placeholder = usage.partition(" ")
    return Option(name, metavar=placeholder or None, help=help, rich_help_panel=group, **settings)


def declared(group: str, name: str, **settings: Any) -> Any:
    """The flag of that Python name, as spec.options gives it."""
    option = next(option for option in OPTIONS if option.name == name)
    return flag(group, option.flag, option.help, **settings)


Words = list[str] | None
Device = Annotated[str | None, flag(WHICH, f"--device {'|'.join(DEVICES)}", "The default is cpu.")]
File = Annotated[Path | None, flag(WHICH, "--file F", f"An image file, instead of ./{image_files.NAME}.")]
Apt = Annotated[Words, declared(PACKAGES, "apt")]
Targets = Annotated[
    Words, flag(WHICH, "--target T", "vllm-openai (default), vllm-test, vllm-dev, vllm-wheel.")
]
Release = Annotated[str | None, declared(WHICH, "release")]
Sources = Annotated[str, declared(WHICH, "sources", envvar="SOURCES")]
Wheelhouse = Annotated[Path | None, declared(PACKAGES, "wheelhouse")]
Extras = Annotated[Words, declared(PACKAGES, "extra")]
OverrideTritonKernels = Annotated[bool, declared(CUDA, "override_triton_kernels")]
Refresh = Annotated[bool, declared(PACKAGES, "refresh")]
ModelName = Annotated[Words, declared(MODEL, "model")]
Adapters = Annotated[Words, declared(MODEL, "adapter")]
ModelInclude = Annotated[Words, declared(MODEL, "model_include")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
VllmArgs = Annotated[Words, typer.Argument(metavar="-- VLLM ARGS", help="Arguments for `vllm serve`.")]
Image = Annotated[str, typer.Argument(metavar="IMAGE", help="An image that the engine has.")]
ImageOrFile = Annotated[
    str | None,
    typer.Argument(metavar="IMAGE", help="An image that the engine has. The default is the image file's."),
]
TestModel = Annotated[
    str | None,
    Option(metavar="NAME|DIR", help="The model to test with. The default is the image's, or a small one."),
]
StartSeconds = Annotated[
    float,
    Option(metavar="SECONDS", min=1, help="The time allowed for the doctor, each start and each answer."),
]
NoServerTest = Annotated[bool, Option("--no-server-test", help="Run only the doctor.")]


def _request(parameters: Mapping[str, Any]) -> Request:
    """From a command's parameters and the image file. A parameter fills the request's field of its name."""
    file = image_files.find(parameters["file"])
    given = {each.name: parameters[each.name] for each in fields(Request) if parameters.get(each.name)}
    given |= {name: list(dict.fromkeys(given[name])) for name in ("targets", "tags") if name in given}
    given["labels"] = _labels(given.get("labels", []))
    given["model"] = _model(*map(parameters.get, ("model", "vllm_args", "model_include")))
    given.setdefault("device", file.device if file else "cpu")
    request = apply(Request(**given), file)
    if not (entries := parameters.get("adapter")):
        return request
    if not request.model:
        raise bad_option(
            "--adapter applies to the model in vllm-openai, and this build has none.",
            "Add --model, or [model] to the image file.",
        )
    return replace(request, model=models.with_adapters(request.model, lora.sources(entries)))


def _file_request(file: Path | None, sources: str) -> Request:
    """For a command that was given no IMAGE."""
    request = _request({"file": file, "sources": sources})
    if not request.image_file:
        raise bad_option(
            f"There is no {image_files.NAME} here, and no IMAGE.",
            "Name an image, or run `vllm-images init` to write an image file.",
        )
    return request


def _image_or_built(image: str | None, file: Path | None, sources: str) -> str:
    """An image file's image is always built, because the file may have changed."""
    if image and file:
        raise bad_option("IMAGE and --file both say which image to take.", "Give one of them.")
    return image or build(_file_request(file, sources))[0]


def _model(
    names: list[str] | None, vllm_args: list[str] | None, include: list[str] | None
) -> models.Model | None:
    if not names and (vllm_args or include):
        raise bad_option(
            "--model-include and the arguments after -- apply to the model in the image, and there is no --model.",
            "Add --model, or leave those out. An image file has `args` and `include` under [model].",
        )
    if names and len(set(names)) > 1:
        raise bad_option("--model is given twice, and an image holds one model.", "Build an image for each.")
    return models.named(names[0], vllm_args or [], include or []) if names else None


@contextmanager
def _errors_exit_with_2(results: Collection[str] = ()) -> Iterator[None]:
    """For the commands whose status 1 is a result. Errors with these codes are such results."""
    try:
        yield
    except ToolError as error:
        error.exit_code = 1 if error.code in results else 2
        raise
    except OSError as error:
        raise ToolError(str(error), _CHECK_THE_PATH, 2) from error


def _labels(pairs: list[str]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise bad_option(f"--label {wrong[0]} has no value.", "Write KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"vllm-images {VERSION}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command("build")
def build_command(
    file: File = None,
    device: Device = None,
    targets: Targets = None,
    release: Release = None,
    sources: Sources = "auto",
    platform: Annotated[str | None, flag(WHICH, "--platform P", "linux/amd64 or linux/arm64.")] = None,
    extras: Extras = None,
    additions: Annotated[Words, declared(PACKAGES, "with")] = None,
    apt: Apt = None,
    wheelhouse: Wheelhouse = None,
    refresh: Refresh = False,
    model: ModelName = None,
    model_include: ModelInclude = None,
    adapter: Adapters = None,
    vllm_args: VllmArgs = None,
    patches: Annotated[list[Path] | None, declared(OWN, "patch")] = None,
    source: Annotated[Path | None, declared(OWN, "source")] = None,
    compile_kernels: Annotated[bool, declared(OWN, "compile_kernels")] = False,
    cpu_isa: Annotated[str | None, declared(CPU, "cpu_isa")] = None,
    onednn: Annotated[Path | None, declared(CPU, "onednn")] = None,
    gpu: Annotated[Words, declared(CUDA, "gpu")] = None,
    cuda_compat: Annotated[Path | None, declared(CUDA, "cuda_compat")] = None,
    cutlass: Annotated[Path | None, declared(CUDA, "cutlass")] = None,
    flashinfer_kernels: Annotated[bool, declared(CUDA, "flashinfer_kernels")] = False,
    override_triton_kernels: OverrideTritonKernels = False,
    tags: Annotated[
        Words, flag(RESULT, "--tag NAME", "Instead of TARGET:DEVICE. Repeat it for more names.")
    ] = None,
    labels: Annotated[Words, flag(RESULT, "--label KEY=VALUE", "A label for the image.")] = None,
    user: Annotated[str | None, declared(RESULT, "user")] = None,
    push: Annotated[bool, flag(RESULT, "--push", "Push --tag, with zstd layers.")] = False,
    output: Annotated[Path, flag(RESULT, "--output DIR", "Where vllm-wheel goes.")] = Path("dist"),
    offline: Annotated[Path | None, declared(RUN, "offline")] = None,
    builder: Annotated[str | None, flag(RUN, "--builder NAME", "A buildx builder.")] = None,
    cache_from: Annotated[
        Words, flag(RUN, "--cache-from SPEC", "A cache to read: an image's name, or buildx's type=... form.")
    ] = None,
    cache_to: Annotated[Words, flag(RUN, "--cache-to SPEC", "A cache to write, in the same forms.")] = None,
    no_cache: Annotated[bool, flag(RUN, "--no-cache", "Run every step again.")] = False,
    verbose: Annotated[bool, flag(RUN, "--verbose", "Show buildx's whole output.")] = False,
    print_only: Annotated[bool, flag(RUN, "--print", "Print the buildx command. Needs no engine.")] = False,
) -> None:
    """Build images. With --model, the image serves that model with the VLLM ARGS."""
    request = _request(locals())
    if print_only:
        print_commands(request)
    else:
        build(request)


@app.command("serve")
def serve_command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL -- VLLM ARGS",
            help="A Hub name or a folder, and arguments for `vllm serve`. "
            "The default is the image's model, or a small one.",
        ),
    ] = None,
    device: Device = None,
    release: Release = None,
    sources: Sources = "auto",
    image: Annotated[str | None, flag(WHICH, "--image NAME", "Serve this image, and build nothing.")] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="0.0.0.0 opens the server to other machines.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="The port on this machine.")] = 8000,
    file: File = None,
) -> None:
    """Build the image if it is missing, and serve a model until Ctrl-C."""
    from vllm_images import serve

    vllm_args = list(arguments or [])
    model = vllm_args.pop(0) if vllm_args and not vllm_args[0].startswith("-") else ""
    options: dict[str, Any] = {"release": release, "sources": sources}
    request = (
        Request(device or "cpu", **options) if image else _request(options | {"file": file, "device": device})
    )
    request.check()
    device = request.device
    docker = engine.connect(buildx=False, create=not image)
    stock = None if request.image_file else f"vllm-openai:{device}"
    held = models.of_image(docker, name) if (name := image or stock) else request.model
    model = model or serve.default_model(held)
    serve.preflight(docker, model, host, port, device, vllm_args, held)
    raise typer.Exit(
        serve.serve(docker, image or build_if_missing(request, docker), model, vllm_args, device, host, port)
    )


class _CountsVllmArgs(TyperCommand):
    """The parser drops `--`, and would take the word after it for a missing IMAGE."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.obj = len(args) - args.index("--") - 1 if "--" in args else 0
        return super().parse_args(ctx, args)


@app.command("warm", cls=_CountsVllmArgs)
def warm_command(
    context: typer.Context,
    image: ImageOrFile = None,
    vllm_args: VllmArgs = None,
    tag: Annotated[
        str | None, Option(metavar="NAME", help="The warmed image's name. An image file's gets -warm added.")
    ] = None,
    file: File = None,
    sources: Sources = "auto",
) -> None:
    """Add compile caches to an image. It is served once on this machine, and the caches become one layer."""
    from vllm_images.warm import warm

    words = list(vllm_args or [])
    if image and len(words) < context.obj:
        words.insert(0, image)
        image = None
    if image and not tag:
        raise bad_option("The warmed image needs a name.", "Add --tag NAME.")
    image = _image_or_built(image, file, sources)
    warm(engine.connect(buildx=False, create=False), image, tag or f"{image}-warm", words)


@app.command("doctor")
def doctor_command(
    image: Image,
    as_json: AsJson = False,
    gpu: Annotated[bool, Option("--gpu", help="Also load and run kernels on a GPU.")] = False,
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=1, help="The time allowed for all checks.")
    ] = TIMEOUT,
) -> None:
    """Check any image that has vLLM. Exit 0: healthy; 1: faults; 2: could not check."""
    from vllm_images.doctor import doctor

    with _errors_exit_with_2():
        raise typer.Exit(doctor(engine.connect(buildx=False, create=False), image, as_json, gpu, timeout))


@app.command("test")
def test_command(
    image: ImageOrFile = None,
    model: TestModel = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write the results as JUnit XML.")] = None,
    timeout: StartSeconds = START_SECONDS,
    no_server_test: NoServerTest = False,
    file: File = None,
    sources: Sources = "auto",
) -> None:
    """Run the doctor, and then a server as a restricted pod. Exit 0: passed; 1: failed; 2: could not test."""
    from vllm_images.acceptance import accept

    with _errors_exit_with_2():
        image = _image_or_built(image, file, sources)
        docker = engine.connect(buildx=False, create=False)
        raise typer.Exit(accept(docker, image, model, junit, timeout, not no_server_test))


@app.command("publish")
def publish_command(
    image: ImageOrFile = None,
    tags: Annotated[
        Words,
        Option(
            "--tag", metavar="REF", help="REGISTRY/NAME:TAG, instead of the image file's. Repeat it for more."
        ),
    ] = None,
    key: Annotated[
        str | None,
        Option("--key", metavar="KEY", help="A key file or a KMS address. Without it, the CI job signs."),
    ] = None,
    unsigned: Annotated[bool, Option("--unsigned", help="Push no signature and no attestations.")] = False,
    model: TestModel = None,
    timeout: StartSeconds = START_SECONDS,
    no_server_test: NoServerTest = False,
    file: File = None,
    sources: Sources = "auto",
) -> None:
    """Build, test, push and sign an image. Exit 0: published; 1: a check failed; 2: could not publish."""
    from vllm_images.publish import FAILED_CHECKS, Trial, cosign, publish

    with _errors_exit_with_2(FAILED_CHECKS):
        if unsigned and key is not None:
            raise bad_option("--unsigned needs no --key.", "Give one of them.")
        source = image or _file_request(file, sources)
        found = source.image_file if isinstance(source, Request) else file and image_files.find(file)
        keys = found.keys if found else {}
        trial = Trial(keys.get("model", {}).get("warm", False), not no_server_test, model, timeout)
        print(publish(source, tags or keys.get("tag", []), trial, None if unsigned else cosign.ready(key)))


@app.command("diff")
def diff_command(
    old: Annotated[str, typer.Argument(metavar="OLD", help="An image that the engine has.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The image to compare with it.")],
    as_json: AsJson = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown, for a pull request.")] = False,
) -> None:
    """Compare two images. Exit 0: no difference; 1: differences; 2: could not compare."""
    from vllm_images.diff import diff

    with _errors_exit_with_2():
        if as_json and markdown:
            raise bad_option("--json and --markdown are two forms of one result.", "Give one of them.")
        form = "json" if as_json else "markdown" if markdown else "table"
        raise typer.Exit(diff(engine.connect(buildx=False, create=False), old, new, form))


@app.command("lock")
def lock_command(
    release: Annotated[
        str | None,
        typer.Argument(metavar="RELEASE", help="A vLLM release. Without one, the image file is locked."),
    ] = None,
    upgrade: Annotated[
        list[str] | None, Option("--upgrade-package", metavar="NAME[==V]", help="Move this pin.")
    ] = None,
    source: Annotated[
        Path | None, Option(metavar="DIR", help="Take the requirements from this checkout.")
    ] = None,
    file: File = None,
    device: Annotated[str | None, Option(metavar="|".join(DEVICES), help="Lock only this device.")] = None,
    upgrade_all: Annotated[bool, Option("--upgrade", help="Move every pin that can move.")] = False,
    check: Annotated[bool, Option("--check", help="Fail if the image file's lock is out of date.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print the changes for a pull request.")] = False,
) -> None:
    """Write the hashed lock of an image file or a vLLM release."""
    from vllm_images.image_file.check import check as check_lock
    from vllm_images.image_file.lock import lock_file
    from vllm_images.lock import lock_release

    if release and (file or check or markdown):
        raise bad_option(
            "--file, --check and --markdown are for an image file, which names its release.",
            "Leave RELEASE out.",
        )
    if check and (upgrade or upgrade_all or markdown):
        raise bad_option(
            "--check changes nothing, so it cannot upgrade or list changes.", "Give one or the other."
        )
    if release:
        lock_release(release, upgrade or [], source, device=device, upgrade_all=upgrade_all)
    elif source or not (image_file := image_files.find(file)):
        raise bad_option(
            "--source needs a RELEASE."
            if source
            else f"There is no {image_files.NAME} here, and no RELEASE.",
            "Name a vLLM release, or run `vllm-images init` to write an image file.",
        )
    elif check:
        check_lock(image_file, device)
    else:
        lock_file(image_file, device, upgrade or [], upgrade_all, markdown)


@app.command("init")
def init_command(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The default is the current folder.")
    ] = Path(),
) -> None:
    """Write a commented vllm-image.toml."""
    from vllm_images.image_file.init import init

    init(folder)


@app.command("fetch")
def fetch_command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to make or to complete.")],
    device: Device = None,
    targets: Targets = None,
    release: Release = None,
    sources: Sources = "auto",
    wheelhouse: Wheelhouse = None,
    extras: Extras = None,
    override_triton_kernels: OverrideTritonKernels = False,
    refresh: Refresh = False,
    file: File = None,
    apt: Apt = None,
    model: ModelName = None,
    model_include: ModelInclude = None,
    adapter: Adapters = None,
    vllm_args: VllmArgs = None,
) -> None:
    """Download all that `build --offline` needs into one folder."""
    from vllm_images.fetch import fetch

    fetch(_request(locals()), folder)


@app.command("report")
def report_command(
    image: Image,
    output: Annotated[Path, Option(metavar="DIR", help="Where the three files go.")] = Path(),
) -> None:
    """Show what fills an image. Also write an HTML page, a CycloneDX SBOM and SLSA provenance."""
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
    except ToolError as error:
        ui.say(error.report())
        sys.exit(error.exit_code)
    except OSError as error:
        ui.say(f"error: {error}\nfix: {_CHECK_THE_PATH}")
        sys.exit(1)


if __name__ == "__main__":
    main()
