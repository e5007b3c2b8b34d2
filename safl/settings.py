"""What every group of settings has. Each layer defines its own, and an Experiment joins them.

Names are kebab-case in files and commands, and snake_case in Python.
"""

from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from safl import own_code
from safl.errors import unknown

Seconds = Annotated[float, Field(ge=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Group(BaseModel):
    """A default may follow from the settings above it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    _recorded: dict[str, Any] = PrivateAttr({})  # the settings of a run that it comes from
    _carried: dict[str, Any] = PrivateAttr({})  # code by its reference, from another process

    @classmethod
    def own_fields(cls) -> list[str]:
        """Without those of the groups that it builds on."""
        return [name for name in cls.model_fields if name in cls.__annotations__]

    def resolved(self, code: Any) -> Any:
        """The object that a `module:name` stands for. Anything else stays as it is."""
        if not own_code.is_reference(code):
            return code
        return self._carried[code] if code in self._carried else own_code.resolve(code)

    def _is_at_hand(self, code: Any) -> bool:
        return code in self._carried or own_code.is_at_hand(code)

    @classmethod
    def _among_literals(cls, value: Any, info: Any) -> str:
        choices = get_args(cls.model_fields[info.field_name].annotation)
        return choice(kebab(info.field_name), value, choices)


def is_own(value: Any) -> bool:
    """Whether a setting holds a user's code, or names it."""
    return callable(value) or own_code.is_reference(value)


def choice(setting: str, value: Any, choices: Any) -> str:
    if isinstance(value, str) and value in choices:
        return value

    def plain(word: Any) -> str:
        return "".join(filter(str.isalnum, str(word).lower()))

    if (found := {plain(each): each for each in choices}.get(plain(value))) is None:
        raise unknown(setting, str(value), choices)
    return found


def kebab(name: str) -> str:
    return name.replace("_", "-")
