from ..support.strict import falling_back, no_fallback  # noqa: F401
