"""Number types for the fields of settings. Each type carries a range, which pydantic enforces.

Add a bound to one of them with `Annotated[PositiveInt, Field(lt=100)]`.
"""

from typing import Annotated

from pydantic import Field, WrapValidator

from semdec.settings.validation import keep_stored_integer

Float = Annotated[float, Field(allow_inf_nan=False), WrapValidator(keep_stored_integer)]
"""A finite number. Use this type in place of `float` for any setting that is stored."""

NonNegativeFloat = Annotated[Float, Field(ge=0)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveInt = Annotated[int, Field(ge=1)]
TimeoutSeconds = Annotated[Float, Field(ge=1)]
