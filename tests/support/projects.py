"""Image files, and the plugin folders that they name."""

import json


def make_project(folder, name, requires=(), tools=("setuptools",), code=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.py").write_text(code)
    (folder / "pyproject.toml").write_text(
        f"[build-system]\nrequires = {json.dumps(list(tools))}\nbuild-backend = 'setuptools.build_meta'\n"
        f"[project]\nname = '{name}'\nversion = '1.0'\ndependencies = {json.dumps(list(requires))}\n"
    )
    return folder


def write_image_file(folder, **keys):
    """Underscores in a key stand for hyphens."""

    def toml(value):
        if isinstance(value, dict):
            return (
                "{"
                + ", ".join(f"{json.dumps(name)} = {json.dumps(text)}" for name, text in value.items())
                + "}"
            )
        return json.dumps(value)

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "vllm-image.toml"
    path.write_text("".join(f"{key.replace('_', '-')} = {toml(value)}\n" for key, value in keys.items()))
    return path
