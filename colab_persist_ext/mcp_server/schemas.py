"""Makes the tools' schemas short, since a model reads all of them in every conversation."""

from typing import Any


def compact(schema: dict[str, Any], is_result: bool) -> dict[str, Any]:
    """The same fields and types. A result's records, which it shows anyway, are plain objects."""

    def shorten(part: dict[str, Any]) -> dict[str, Any]:
        if is_result and "$ref" in part:
            return {"type": "object"}
        dropped = ("title", *(("default", "description", "$defs") if is_result else ()))
        short = {key: value for key, value in part.items() if key not in dropped}
        if "properties" in short:
            short["properties"] = {
                name: shorten(field) for name, field in short["properties"].items()
            }
        if "items" in short:
            short["items"] = shorten(short["items"])
        if "anyOf" in short:
            short["anyOf"] = choices = list(map(shorten, short["anyOf"]))
            if is_result and all(choice.keys() == {"type"} for choice in choices):
                return {"type": [choice["type"] for choice in choices]}
        return short

    return shorten(schema)
