"""The setting checks under the name by which the manual of release 0.1 imports them."""

from hydralm.common.settings import (
    SettingError,
    require,
    require_choice,
    require_non_negative,
    require_positive,
)

__all__ = ["SettingError", "require", "require_choice", "require_non_negative", "require_positive"]
