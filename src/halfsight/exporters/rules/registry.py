"""The tables of rules, by primitive name.

Every rule also takes the primitive's operands and parameters. For a case that it does
not cover it raises NotImplementedError, with a text that follows the primitive's name.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class RuleTable(dict[str, Callable[..., Any]]):
    """Rules that have one calling convention."""

    def register(self, *primitives: str) -> Callable[[_Function], _Function]:
        """Return a decorator that makes a function the rule of `primitives`."""

        def register_rule(rule: _Function) -> _Function:
            self.update(dict.fromkeys(primitives, rule))
            return rule

        return register_rule

    def register_variants(
        self, variants: Mapping[str, Any]
    ) -> Callable[[_Function], _Function]:
        """Like `register`, but the rule's first argument is `variants[primitive]`."""

        def register_rule(rule: _Function) -> _Function:
            for primitive, variant in variants.items():
                self[primitive] = functools.partial(rule, variant)
            return rule

        return register_rule


RULES = RuleTable()
"""Each takes the graph and the first result's shape and type, and adds nodes."""
DECOMPOSITIONS = RuleTable()
"""Each is a JAX function that computes the primitive from others."""
CONTROL_FLOW_RULES = RuleTable()
"""Each takes the translator and all results' shapes and types, and inlines jaxprs."""
