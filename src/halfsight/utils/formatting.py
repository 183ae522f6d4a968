"""Numbers as text, for the terminal and for captions. It loads without JAX."""


def format_number(value: float) -> str:
    """Format `value` to at least four significant digits, whatever its magnitude."""
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:#.4g}"
