"""Recognises the command lines that start vLLM's server. Every Python start imports this, so it imports little."""

import os

TOOLS = os.path.realpath(__file__).rpartition("/vllm_tools/")[0]
# The launcher sets this for the server that it starts. It holds what the health check needs, as JSON.
LAUNCHED = "LAUNCHED_SERVER"
# The key of the code, which the processes of one engine inherit from the first.
CODE_KEY = "LAUNCHED_CODE_KEY"

_GRPC_DEFAULTS = ["--grpc", "--port=50051"]


def server_arguments(program: str, words: list[str]) -> list[str] | None:
    """What `vllm serve` would be given, if this Python module or script starts a server with `words`."""
    module = program.removesuffix(".py").replace("/", ".")
    if os.path.basename(program) == "vllm" or module.endswith("vllm.entrypoints.cli.main"):
        if words[:2] == ["launch", "render"]:
            return words[2:]
        return words[1:] if words[:1] == ["serve"] else None
    if "vllm.entrypoints." not in module:
        return None
    if module.endswith(".grpc_server"):
        return _GRPC_DEFAULTS + words
    return words if module.endswith(("api_server", ".api_server.entry", ".render.entry")) else None


def only_renders(command: list[str]) -> bool:
    """Whether this server is the one that has no engine, and so needs no device."""
    is_module = any(word.endswith(("render.entry", "render/entry.py")) for word in command)
    return is_module or any(command[at : at + 2] == ["launch", "render"] for at in range(len(command)))


def split_python(command: list[str]) -> tuple[str, str, list[str]]:
    """The letters of the interpreter's options, the module or script, and its arguments."""
    letters, words = "", command[1:]
    while words and words[0].startswith("-") and words[0] != "-":
        option = words.pop(0)
        if option.startswith("--"):
            del words[: option == "--check-hash-based-pycs"]
            continue
        for index, letter in enumerate(option[1:], start=2):
            letters += letter
            if letter in "cmWX":  # The value is the rest of this word, or else the next word.
                value = option[index:] or (words.pop(0) if words else "")
                if letter in "cm":
                    return letters, value if letter == "m" else "", words
                break
    return letters, words[0] if words else "", words[1:]


def python_server(command: list[str]) -> list[str] | None:
    """The server's arguments, if `command` has Python start vLLM's server without the launcher."""
    if not command or not os.path.basename(command[0]).startswith("python"):
        return None
    _, program, words = split_python(command)
    found = server_arguments(program, words)
    return None if found is None or os.path.realpath(program) == f"{TOOLS}/bin/vllm" else found


def import_path(command: list[str], pythonpath: str, safe_path: bool) -> list[str]:
    """The folders that Python searches for this command before its own."""
    letters, program, _ = split_python(command)
    folders = [] if {"E", "I"} & set(letters) or not pythonpath else pythonpath.split(":")
    if not (safe_path or {"I", "P"} & set(letters)):
        folders.insert(0, "." if "m" in letters else os.path.dirname(os.path.realpath(program)))
    return [os.path.abspath(folder) for folder in folders]
