"""Optional dependencies."""

from importlib.util import find_spec

from hydralm.common.errors import UserError


def require_extra(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UserError(f"{purpose} needs {module}. Install it with: pip install 'hydralm[{extra}]'")
