"""How a model reads and encodes its columns. Version 1 had lists of measures, factors and interactions."""

from typing import Any

import numpy as np

State = dict[str, Any]

_FIRST_YEAR = 1970  # version 1 read every year of two digits as one of the hundred from this


def from_version_1(content: State) -> None:
    holder, key = content["model"], "encoding"
    if holder[key]["kind"] == "kernel":
        holder, key = holder[key], "inner"
    if holder[key]["kind"] == "table":
        holder[key] = _table(holder[key])
        if content.get("solver", {}).get("table"):
            grown = _growing(content["solver"]["table"], holder[key])
            content["solver"]["table"] = grown | {"has_intercept": content["model"]["has_intercept"]}


def _table(old: State) -> State:
    columns = [
        {key: measure[key] for key in ("name", "kind", "lenient", "day_first")}
        | ({"first_year": _FIRST_YEAR} if measure["kind"] == "date" else {})
        for measure in old["measures"]
    ]
    numbers = {m["name"]: {"type": "number", "column": m["name"], "fill": m["fill"]} for m in old["measures"]}
    flags = [{"type": "gapflag", "column": measure["name"]} for measure in old["measures"] if measure["flagged"]]
    factors: dict[tuple[str, ...], State] = {}
    for factor in old["factors"]:
        factors[tuple(factor["columns"])] = _factor(factor, factors)
    columns += [{"name": key[0], "kind": "category"} for key in factors if len(key) == 1]
    products, slopes = [], []
    for a, b in old["interactions"]:
        if a in numbers and b in numbers:
            products.append({"type": "product", "left": numbers[a], "right": numbers[b]})
        elif a in numbers or b in numbers:  # the reference level had no slope of its own
            number, factor = (numbers[a], factors[b,]) if a in numbers else (numbers[b], factors[a,])
            slopes.append({"type": "product", "left": number, "right": factor | {"levels": factor["levels"][1:]}})
    terms = [*numbers.values(), *flags, *products, *factors.values(), *slopes]
    target = {"name": "", "kind": "category"} if old["text_target"] else None
    return {"kind": "table", "columns": columns, "terms": terms, "target": target, "written": _written(factors)}


def _written(factors: dict[tuple[str, ...], State]) -> dict[str, str]:
    """Version 1 did not record which columns were listed as categories. Those with numbers for levels need C()."""
    from polyak.features.formula.variables import quoted
    from polyak.io.numbers import looks_like_number

    singles = {key[0]: factor["levels"] for key, factor in factors.items() if len(key) == 1}
    return {name: f"C({quoted(name)})" for name, levels in singles.items() if any(map(looks_like_number, levels))}


def _factor(old: State, earlier: dict[tuple[str, ...], State]) -> State:
    is_hashed = old["hash_bits"] is not None
    term, *others = ({"type": "onehot", "column": name} for name in old["columns"])
    if others:
        left, right = (term, *others) if is_hashed else (earlier[name,] for name in old["columns"])
        term = {"type": "pair", "left": left, "right": right, "pooled": not is_hashed}
    return ({"type": "hashed", "inner": term, "bits": old["hash_bits"]} if is_hashed else term) | {
        "levels": old["levels"]
    }


def _growing(old: State, encoding: State) -> State:
    """Each number's first value is all that was kept of it, so its mean starts afresh and its range is unknown."""
    count, flags = len(old["fills"]), old["flags"]
    order = [
        *range(count),
        *flags[flags >= 0],
        *(column for known in old["levels"].values() for column in known.values()),
    ]
    flagged = {term["column"] for term in encoding["terms"] if term["type"] == "gapflag"}
    names, numbers = [term["column"] for term in encoding["terms"][:count]], {}
    for name, first in zip(names, old["fills"].tolist(), strict=True):
        seen = {"count": 1, "total": first, "origin": first, "least": -np.inf, "most": np.inf}
        numbers[name] = {} if np.isnan(first) else seen | {"fill": first if name in flagged else None}
    schema = {column["name"]: column for column in encoding["columns"]}
    return {
        "blueprint": {"schema": schema, "inherited": list(schema), "ignored": []},
        "encoding": encoding, "order": np.array(order, np.int64), "width": len(order), "centred": count,
        "numbers": numbers, "late_flags": [], "watched": {}, "dormant": {}, "holds_references": False,
        "remarks": {},
        "role_numbers": {},
        "is_begun": True, "reference_rows": dict(zip(old["levels"], old["reference_rows"].tolist(), strict=True)),
    }  # fmt: skip
