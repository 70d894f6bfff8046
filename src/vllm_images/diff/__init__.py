"""`vllm-images diff`: what a reviewer needs to know about the step from one image to another."""

from concurrent.futures import ThreadPoolExecutor

from vllm_images.diff import forms
from vllm_images.diff.compare import compare
from vllm_images.engine import Engine
from vllm_images.report.inventory import take_inventory

FORMS = {"table": forms.table, "json": forms.as_json, "markdown": forms.markdown}


def diff(engine: Engine, old: str, new: str, form: str = "table") -> int:
    """Print the differences. Return 1 if there are any, and 0 if not."""
    with ThreadPoolExecutor() as pool:
        difference = compare(*pool.map(lambda image: take_inventory(engine, image, sizes=False), (old, new)))
    print(FORMS[form](difference))
    return int(difference.differs)
