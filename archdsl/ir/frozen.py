"""The base of every IR model."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    # Deferring keeps start-up short: a command builds only the validators that it uses.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)
