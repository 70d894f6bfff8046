"""The command's name for the project's one error type."""

from vllm_tools.errors import ToolError

UserError = ToolError
