"""Prints the tables as C++. The build runs this without torch: ``python -m ... OUTPUT``."""

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

from affinet.invariants.local_tables import KERNEL_TABLES, LocalTable
from affinet.invariants.polynomials import Polynomial, Program
from affinet.invariants.tables import JET, NEGLIGIBLE, NEXT_JET, Pool, Table


def tables_digest() -> str:
    """Tells whether a built kernel still matches the tables."""
    return hashlib.sha256(repr(KERNEL_TABLES).encode()).hexdigest()[:16]


def _list(values: Iterable[object]) -> str:
    return "{" + ", ".join(str(v).lower() if isinstance(v, bool) else str(v) for v in values) + "}"


def _body(assignments: dict[str, Polynomial]) -> str:
    lines, results = Program.of(list(assignments.values())).source(number_suffix="f")
    names = [f"{name} = jet[{i}]" for i, name in enumerate(JET)]
    names += [f"{name} = next[{i}]" for i, name in enumerate(NEXT_JET)]
    return "\n    ".join(
        [
            f"[[maybe_unused]] const Vec {', '.join(names)};",
            *(f"const Vec {name} = {expression};" for name, expression in lines),
            *(f"{target} = {result};" for target, result in zip(assignments, results, strict=True)),
        ]
    )


def _pool_rule(table: Table, pool: Pool) -> str:
    powers = [dict(pool.reference).get(other.name, 0.0) for other in table.pools]
    return _list([pool.measured, pool.floor if pool.reference else 0.0, _list(powers)])


def _local_parts(table: LocalTable) -> str:
    terms = table.measure.terms
    return f"""static constexpr int kQuarters[] = {_list(table.quarters)};
  static constexpr float kGains[] = {_list(table.gains)}, kFloor = {table.measure.floor};
  static INLINE Vec measure(const Vec* jet, const Vec* next) {{
    Vec total;
    {_body({"total": sum(terms[1:], terms[0])})}
    return total;
  }}"""


def _struct(table: Table) -> str:
    members = table.members
    if isinstance(table, LocalTable):
        terms = table.measure.terms
        derivatives, parts = table.derivatives(sum(terms[1:], terms[0])), _local_parts(table)
    else:
        derivatives, parts = table.derivatives(), ""
    gradients = {
        f"{target}[{i}]": derivatives[name]
        for target, names in (("by_jet", JET), ("by_next", NEXT_JET))
        for i, name in enumerate(names)
        if name in derivatives
    }
    pool_of = [p for p, pool in enumerate(table.pools) for _ in pool.members]
    return f"""
struct {table.name}_table {{
  static constexpr int kMembers = {len(members)}, kPools = {len(table.pools)};
  static constexpr int kPoolOf[] = {_list(pool_of)};
  static constexpr bool kPaired[] = {_list(table.paired)};
  static constexpr bool kReadsNext[] = {_list(name in derivatives for name in NEXT_JET)};
  static constexpr Pool kPoolRules[] = {_list(_pool_rule(table, pool) for pool in table.pools)};
  {parts}
  static INLINE void values(const Vec* jet, const Vec* next, Vec* member) {{
    {_body({f"member[{m}]": member for m, member in enumerate(members)})}
  }}
  static INLINE void gradients(const Vec* jet, const Vec* next, const Vec* seed, Vec* by_jet,
                               [[maybe_unused]] Vec* by_next) {{
    {_body(gradients)}
  }}
}};
"""


def header() -> str:
    entries = _list(
        f'{"local_" * isinstance(table, LocalTable)}table_of<{name}_table>("{name}")'
        for name, table in KERNEL_TABLES.items()
    )
    return f"""// Generated from affinet.invariants.tables.
#pragma once

#include "local.h"
{"".join(map(_struct, KERNEL_TABLES.values()))}
constexpr Table kTables[] = {entries};
constexpr float kNegligible = {NEGLIGIBLE}f;
constexpr char kTablesDigest[] = "{tables_digest()}";
"""


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(header())
